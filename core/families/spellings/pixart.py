from .table import Spelling, qkv, same, within

_EMBEDDER = {"mlp.0": "linear_1", "mlp.2": "linear_2"}
_BLOCK = {
    **same("scale_shift_table"),
    "attn.qkv": qkv("attn1"),
    "attn.proj": "attn1.to_out.0",
    "cross_attn.q_linear": "attn2.to_q",
    "cross_attn.kv_linear": ("attn2.to_k", "attn2.to_v"),
    "cross_attn.proj": "attn2.to_out.0",
    "mlp.fc1": "ff.net.0.proj",
    "mlp.fc2": "ff.net.2",
}
SPELLING = Spelling(
    {
        "x_embedder.proj": "pos_embed.proj",
        **within("t_embedder", "adaln_single.emb.timestep_embedder", _EMBEDDER),
        **within("csize_embedder", "adaln_single.emb.resolution_embedder", _EMBEDDER),
        **within("ar_embedder", "adaln_single.emb.aspect_ratio_embedder", _EMBEDDER),
        "t_block.1": "adaln_single.linear",
        **within(
            "y_embedder",
            "caption_projection",
            {"y_proj.fc1": "linear_1", "y_proj.fc2": "linear_2", **same("y_embedding")},
        ),
        **within("blocks.N", "transformer_blocks.N", _BLOCK),
        "final_layer.linear": "proj_out",
        "final_layer.scale_shift_table": "scale_shift_table",
    },
    unused=("pos_embed",),
)
