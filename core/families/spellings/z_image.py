from .table import Spelling, qkv, same, within

_BLOCK = {
    "attention.qkv": qkv("attention"),
    **within("attention", "attention", {"out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}),
    **same("feed_forward", "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2", "adaLN_modulation"),
}
SPELLING = Spelling(
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer": "all_final_layer.2-1",
        **same("x_pad_token", "cap_pad_token", "t_embedder", "cap_embedder"),
        **within("layers.N", "layers.N", _BLOCK),
        **within("noise_refiner.N", "noise_refiner.N", _BLOCK),
        **within("context_refiner.N", "context_refiner.N", _BLOCK),
    },
    unused=("norm_final.weight",),
)
