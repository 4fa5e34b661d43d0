from .family import Family, InComfy
from .flux import EMBEDDER, ROW_SHARES, SWAPPED, TRUNK
from .spelling import Spelling, qkv, same, within
from .stack_facts import StackFacts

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
_HUNYUAN_VIDEO = Family(
    "hunyuan_video",
    "HunyuanVideo",
    ("^txt_in.individual_token_refiner",),
    wins_over=("flux",),
    stacks=(StackFacts("*refiner*", fixed="ComfyUI always builds a token refiner of two blocks"),),
    spared=("txt_in", "context_embedder"),
    spelling=Spelling({**TRUNK, **within("txt_in", "context_embedder", _TEXT_INPUT)}, SWAPPED, ROW_SHARES),
)
FAMILIES = (
    _HUNYUAN_VIDEO,
    _HUNYUAN_VIDEO.in_diffusers(InComfy.FAILS, "^context_embedder.token_refiner", wins_over=("flux.diffusers",)),
)
