from .family import Family, InComfy
from .spellings import z_image
from .stack_facts import StackFacts

_LUMINA = Family(
    "lumina2",
    "Lumina 2",
    ("^cap_embedder", "^noise_refiner.N.attention.k_norm"),
    stacks=(StackFacts("*_refiner", fixed="ComfyUI always builds refiners of two blocks"),),
    spared=("adaLN_modulation", "noise_refiner", "context_refiner"),
)
_Z_IMAGE = _LUMINA.variant("z_image", "Z-Image", "^cap_pad_token", spelling=z_image.SPELLING)
FAMILIES = (
    _LUMINA,
    _LUMINA.in_diffusers(InComfy.FAILS, "^time_caption_embed", "^noise_refiner"),
    _Z_IMAGE,
    _Z_IMAGE.in_diffusers(InComfy.CONVERTS, "^all_x_embedder", "^noise_refiner"),
    Family("omnigen2", "OmniGen 2", ("^time_caption_embed", "^ref_image_refiner"), wins_over=("lumina2.diffusers",)),
)
