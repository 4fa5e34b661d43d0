from .family import Family, InComfy
from .spellings import hunyuan_video
from .stack_facts import StackFacts

_HUNYUAN_VIDEO = Family(
    "hunyuan_video",
    "HunyuanVideo",
    ("^txt_in.individual_token_refiner",),
    wins_over=("flux",),
    stacks=(StackFacts("*refiner*", fixed="ComfyUI always builds a token refiner of two blocks"),),
    spared=("txt_in", "context_embedder"),
    spelling=hunyuan_video.SPELLING,
)
FAMILIES = (
    _HUNYUAN_VIDEO,
    _HUNYUAN_VIDEO.in_diffusers(InComfy.FAILS, "^context_embedder.token_refiner", wins_over=("flux.diffusers",)),
)
