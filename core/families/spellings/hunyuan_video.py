from .flux import EMBEDDER, ROW_SHARES, SWAPPED, TRUNK
from .table import Spelling, qkv, same, within

_REFINER_BLOCK = {
    **same("norm1", "norm2"),
    "self_attn.qkv": qkv("attn"),
    "self_attn.proj": "attn.to_out.0",
    "mlp.0": "ff.net.0.proj",
    "mlp.2": "ff.net.2",
    "adaLN_modulation.1": "norm_out.linear",
}
_TEXT_INPUT = {
    "input_embedder": "proj_in",
    **within("t_embedder", "time_text_embed.timestep_embedder", EMBEDDER),
    **within("c_embedder", "time_text_embed.text_embedder", EMBEDDER),
    **within("individual_token_refiner.blocks.N", "token_refiner.refiner_blocks.N", _REFINER_BLOCK),
}
_VERSION_1 = {**TRUNK, **within("txt_in", "context_embedder", _TEXT_INPUT)}
_VERSION_1_5 = {
    **_VERSION_1,
    **within("time_in", "time_embed.timestep_embedder", EMBEDDER),
    **within(
        "byt5_in", "context_embedder_2", {"layernorm": "norm", "fc1": "linear_1", "fc2": "linear_2", "fc3": "linear_3"}
    ),
    **within("vision_in.proj", "image_embedder", {"0": "norm_in", "1": "linear_1", "3": "linear_2", "4": "norm_out"}),
    "cond_type_embedding": "cond_type_embed",
}
SPELLING = Spelling(_VERSION_1, SWAPPED, ROW_SHARES)
SPELLING_1_5 = Spelling(_VERSION_1_5, SWAPPED, ROW_SHARES)
