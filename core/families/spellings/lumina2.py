from .table import Spelling, qkv, same, within

_BLOCK = {
    "attention.qkv": qkv("attn"),
    **within("attention", "attn", {"out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}),
    **within("feed_forward", "feed_forward", {"w1": "linear_1", "w2": "linear_2", "w3": "linear_3"}),
    "attention_norm2": "norm2",
    **same("ffn_norm1", "ffn_norm2"),
}
_MODULATED_BLOCK = {**_BLOCK, "attention_norm1": "norm1.norm", "adaLN_modulation.1": "norm1.linear"}
SPELLING = Spelling(
    {
        **same("x_embedder"),
        "cap_embedder": "time_caption_embed.caption_embedder",
        **within("t_embedder.mlp", "time_caption_embed.timestep_embedder", {"0": "linear_1", "2": "linear_2"}),
        **within("layers.N", "layers.N", _MODULATED_BLOCK),
        **within("noise_refiner.N", "noise_refiner.N", _MODULATED_BLOCK),
        **within("context_refiner.N", "context_refiner.N", {**_BLOCK, "attention_norm1": "norm1"}),
        "final_layer.adaLN_modulation.1": "norm_out.linear_1",
        "final_layer.linear": "norm_out.linear_2",
    },
    # Three heads of queries share one of keys and one of values.
    row_shares={f"{stack}.N.attention.qkv": (3, 1, 1) for stack in ("layers", "noise_refiner", "context_refiner")},
    unused=("norm_final.weight",),
)
