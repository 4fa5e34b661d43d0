from .family import Family, InComfy
from .spelling import Spelling, qkv, same, within
from .stack_facts import StackFacts

_BLOCK = {
    "attention.qkv": qkv("attention"),
    **within("attention", "attention", {"out": "to_out.0", "q_norm": "norm_q", "k_norm": "norm_k"}),
    **same("feed_forward", "attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2", "adaLN_modulation"),
}
_SPELLING = Spelling(
    {
        "x_embedder": "all_x_embedder.2-1",
        "final_layer": "all_final_layer.2-1",
        **same("x_pad_token", "cap_pad_token", "t_embedder", "cap_embedder"),
        **within("layers.N", "layers.N", _BLOCK),
        **within("noise_refiner.N", "noise_refiner.N", _BLOCK),
        **within("context_refiner.N", "context_refiner.N", _BLOCK),
    }
)
_LUMINA = Family(
    "lumina2",
    "Lumina 2",
    ("^cap_embedder", "^noise_refiner.N.attention.k_norm"),
    stacks=(StackFacts("*_refiner", fixed="ComfyUI always builds refiners of two blocks"),),
    spared=("adaLN_modulation", "noise_refiner", "context_refiner"),
)
_Z_IMAGE = _LUMINA.variant("z_image", "Z-Image", "^cap_pad_token", spelling=_SPELLING)
FAMILIES = (
    _LUMINA,
    _LUMINA.in_diffusers(InComfy.FAILS, "^time_caption_embed", "^noise_refiner"),
    _Z_IMAGE,
    _Z_IMAGE.in_diffusers(InComfy.CONVERTS, "^all_x_embedder", "^noise_refiner"),
    Family("omnigen2", "OmniGen 2", ("^time_caption_embed", "^ref_image_refiner"), wins_over=("lumina2.diffusers",)),
)
