"""Flux and its descendants."""

from .family import BlockList, Family, InComfy, encoders
from .spellings import chroma, flux, flux2, longcat, trainers
from .stack_facts import StackFacts

_STREAMS = "double_blocks|single_blocks"
_ENTRY = ("img_in.", "txt_in.", "time_in.", "vector_in.", "guidance_in.")
_LISTS = (
    BlockList(
        "CLIP, T5, IN, the double and single blocks, OUT", 57, ("clip", "t5", _ENTRY, slice(None), ("final_layer.",))
    ),
)
_FLUX = Family(
    "flux",
    "Flux",
    ("^double_blocks.N.img_attn", "^img_in"),
    counted=_STREAMS,
    no_packing=("img_in", "txt_in", "vector_in.in_layer"),
    spelling=flux.SPELLING,
    lora_spellings=trainers.FLUX,
    norm_leaf="scale",
    latents="flux",
    encoders=encoders("clip_l", "t5xxl"),
    block_lists=_LISTS,
)
_LONGCAT = _FLUX.variant(
    "longcat_image",
    "LongCat-Image",
    shapes={"txt_in.weight": (None, 3584)},
    spelling=longcat.SPELLING,
    norm_leaf="weight",
    encoders=encoders("qwen25_7b"),
)
_FLUX2 = Family(
    "flux2",
    "Flux.2",
    ("^double_stream_modulation_img", "^img_in"),
    wins_over=("flux",),
    counted=_STREAMS,
    no_packing=("img_in", "txt_in"),
    spelling=flux2.SPELLING,
    lora_spellings=trainers.FLUX2,
    norm_leaf="scale",
    latents="flux2",
    encoders=encoders("mistral3_24b", "qwen3_4b", "qwen3_8b"),
)
_CHROMA = Family(
    "chroma",
    "Chroma",
    ("^distilled_guidance_layer",),
    wins_over=("flux",),
    stacks=(StackFacts("*", fixed_because="its modulation comes from one network, addressed by block number"),),
    spared=("distilled_guidance_layer", "nerf_blocks"),
    no_packing=("txt_in",),
    spelling=chroma.SPELLING,
    lora_spellings=trainers.FLUX,
    norm_leaf="scale",
    latents="flux",
    vae_prefix="first_stage_model.",
    encoders=encoders("t5xxl", under="cond_stage_model."),
    block_lists=_LISTS,
)
FAMILIES = (
    _FLUX,
    _FLUX.in_diffusers(
        InComfy.CONVERTS,
        "^x_embedder.weight",
        "^context_embedder",
        "^transformer_blocks.N.attn.add_q_proj",
        "^time_text_embed",
    ),
    _LONGCAT,
    _LONGCAT.in_diffusers(
        InComfy.FAILS,
        "^x_embedder.weight",
        "^single_transformer_blocks",
        "^time_embed.timestep_embedder",
        shapes={"context_embedder.weight": (None, 3584)},
    ),
    _FLUX.variant(
        "ovis",
        "Ovis-Image",
        "^txt_norm",
        wins_over=("qwen_image",),
        spelling=None,
        lora_spellings=trainers.OVIS,
        encoders={},
    ),
    _FLUX2,
    *(
        _FLUX2.variant(f"flux2_{id}", "Flux.2", shapes={"txt_in.weight": (None, width)}, encoders=encoders(id))
        for id, width in (("mistral3_24b", 15360), ("qwen3_4b", 7680), ("qwen3_8b", 12288))
    ),
    _FLUX2.in_diffusers(InComfy.FAILS, "^double_stream_modulation_img", "^x_embedder"),
    _CHROMA,
    _CHROMA.in_diffusers(InComfy.FAILS, "^distilled_guidance_layer", "^x_embedder", wins_over=("chroma",)),
    _CHROMA.variant("chroma_radiance", "Chroma Radiance", "^nerf_blocks", latents="pixels"),
    Family(
        "flux3",
        "Flux 3",
        ("^content_mode_blocks.image.N", "^single_stream_modulations.txt"),
        is_untried=True,
        counted="single_blocks",
        stacks=(
            StackFacts("txt_mode_blocks|*.image_cond", is_side=True),
            StackFacts(
                "content_mode_blocks.*|txt_mode_blocks",
                caution="ComfyUI builds txt_mode_blocks and both content_mode_blocks at one depth. Keep as many of "
                "each, with a line in `keep` for each stack",
            ),
        ),
        lora_spellings=trainers.FLUX3,
        latents="flux2",
        encoders=encoders("qwen3vl_4b"),
    ),
)
