"""Lumina 2 and the models built like it."""

from dataclasses import replace

from .family import Family, InComfy, encoders
from .spellings import lumina2, z_image
from .stack_facts import StackFacts

_REFINERS = (StackFacts("*_refiner", fixed_because="ComfyUI always builds refiners of two blocks"),)
_LUMINA = Family(
    "lumina2",
    "Lumina 2",
    ("^cap_embedder", "^noise_refiner.N.attention.k_norm"),
    counted="layers",
    stacks=_REFINERS,
    spared=("adaLN_modulation", "noise_refiner", "context_refiner"),
    no_packing=("cap_embedder.1",),
    spelling=lumina2.SPELLING,
    lora_spellings=(replace(z_image.SPELLING, row_shares=lumina2.SPELLING.row_shares),),
    latents="flux",
    encoders=encoders("gemma2_2b"),
    in_gguf="lumina2",
)
_Z_IMAGE = _LUMINA.variant(
    "z_image", "Z-Image", "^cap_pad_token", spelling=z_image.SPELLING, lora_spellings=(), encoders=encoders("qwen3_4b")
)
FAMILIES = (
    _LUMINA,
    _LUMINA.in_diffusers(InComfy.FAILS, "^time_caption_embed", "^noise_refiner"),
    _LUMINA.variant("newbie", "NewBie", "^clip_text_pooled_proj", spelling=None, encoders={}),
    _Z_IMAGE,
    _Z_IMAGE.in_diffusers(InComfy.CONVERTS, "^all_x_embedder", "^noise_refiner"),
    _Z_IMAGE.variant(
        "z_image_pixels",
        "Z-Image in pixel space",
        "^dec_net",
        lora_spellings=(z_image.SPELLING,),
        counted="layers|dec_net.res_blocks",
        spelling=None,
        no_packing=("cap_embedder.1", "x_embedder", "input_embedder"),
        latents="pixels",
        no_blocks=("cond_embed",),
    ),
    Family(
        "omnigen2",
        "OmniGen 2",
        ("^time_caption_embed", "^ref_image_refiner"),
        wins_over=("lumina2.diffusers",),
        latents="flux",
        encoders=encoders("qwen25_3b"),
    ),
    Family(
        "boogu",
        "Boogu-Image",
        ("^double_stream_layers.N.img_instruct_attn",),
        wins_over=("lumina2.diffusers", "omnigen2"),
        counted="*_stream_layers",
        latents="flux",
        encoders=encoders("qwen3vl_8b"),
    ),
)
