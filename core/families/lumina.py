"""Lumina 2 and the models built like it."""

from dataclasses import replace
from typing import Any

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
# Ming-Image is as wide as Z-Image. It has no pad token, or else a marker.
_MING_FACTS: dict[str, Any] = {
    "is_untried": True,
    "spelling": z_image.SPELLING,
    "lora_spellings": (),
    "latents": "wan21",
    "encoders": encoders(ming_encoder="ming_image"),
}
_MING_WIDTH = {"cap_embedder.1.weight": (3840, None)}
_MING = _LUMINA.variant(
    "ming_image", "Ming-Image", shapes=_MING_WIDTH, lacks=("^cap_pad_token|^dec_net",), **_MING_FACTS
)
FAMILIES = (
    _LUMINA,
    _LUMINA.in_diffusers(InComfy.FAILS, "^time_caption_embed", "^noise_refiner"),
    _LUMINA.variant("newbie", "NewBie", "^clip_text_pooled_proj", spelling=None, encoders={}),
    _Z_IMAGE,
    _Z_IMAGE.in_diffusers(InComfy.CONVERTS, "^all_x_embedder", "^noise_refiner", "^cap_pad_token"),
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
    _MING,
    _MING.in_diffusers(InComfy.CONVERTS, "^all_x_embedder", "^noise_refiner", shapes=_MING_WIDTH),
    _Z_IMAGE.variant("ming_image_layer", "Ming-Image", "^__ming_image__", **_MING_FACTS),
    Family(
        "fibo2",
        "Fibo 2",
        ("^perceiver.latent_queries", "^layers.N.attention.qkv"),
        is_untried=True,
        counted="layers|noise_refiner|perceiver.layers",
        stacks=(
            StackFacts("perceiver.layers", is_side=True),
            StackFacts(
                "layers",
                caution="each block that has `cross_attention` reads its own share of the text, so keep all of those",
            ),
        ),
        spared=("adaLN_modulation",),
        latents="flux2",
        encoders=encoders("qwen3vl_4b"),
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
