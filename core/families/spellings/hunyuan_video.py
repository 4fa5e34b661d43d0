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
SPELLING = Spelling({**TRUNK, **within("txt_in", "context_embedder", _TEXT_INPUT)}, SWAPPED, ROW_SHARES)
