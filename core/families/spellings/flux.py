from .table import Spelling, qkv, within

EMBEDDER = {"in_layer": "linear_1", "out_layer": "linear_2"}
QK_NORMS = {"query_norm": "norm_q", "key_norm": "norm_k"}
_MLP = {"0": "net.0.proj", "2": "net.2"}
JOINT_ATTENTION = {
    "img_attn.qkv": qkv("attn"),
    "txt_attn.qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.proj": "attn.to_add_out",
    **within("img_attn.norm", "attn", QK_NORMS),
    **within("txt_attn.norm", "attn", {"query_norm": "norm_added_q", "key_norm": "norm_added_k"}),
}
_DOUBLE_BLOCK = {
    **JOINT_ATTENTION,
    "img_mod.lin": "norm1.linear",
    "txt_mod.lin": "norm1_context.linear",
    **within("img_mlp", "ff", _MLP),
    **within("txt_mlp", "ff_context", _MLP),
}
_SINGLE_BLOCK = {
    "modulation.lin": "norm.linear",
    "linear1": (*qkv("attn"), "proj_mlp"),
    "linear2": "proj_out",
    **within("norm", "attn", QK_NORMS),
}
# HunyuanVideo has the same trunk.
TRUNK = {
    **within("time_in", "time_text_embed.timestep_embedder", EMBEDDER),
    **within("vector_in", "time_text_embed.text_embedder", EMBEDDER),
    **within("guidance_in", "time_text_embed.guidance_embedder", EMBEDDER),
    **within("double_blocks.N", "transformer_blocks.N", _DOUBLE_BLOCK),
    **within("single_blocks.N", "single_transformer_blocks.N", _SINGLE_BLOCK),
    "img_in": "x_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
}
SWAPPED = ("final_layer.adaLN_modulation.1",)
ROW_SHARES = {"single_blocks.N.linear1": (1, 1, 1, 4)}
SPELLING = Spelling({**TRUNK, "txt_in": "context_embedder"}, SWAPPED, ROW_SHARES)
