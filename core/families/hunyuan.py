"""Tencent's models for pictures, video and meshes."""

from .family import Family, InComfy, encoders
from .spellings import hunyuan_video, trainers
from .stack_facts import StackFacts

_SKIPS = (StackFacts("*", fixed_because="its two halves are joined by skip connections"),)
_QWEN_AND_BYT5 = encoders("qwen25_7b", "byt5_small")
_VIDEO = Family(
    "hunyuan_video",
    "HunyuanVideo",
    ("^txt_in.individual_token_refiner",),
    wins_over=("flux",),
    counted="double_blocks|single_blocks",
    stacks=(StackFacts("*refiner*", fixed_because="ComfyUI always builds a token refiner of two blocks"),),
    spared=("txt_in", "context_embedder"),
    no_packing=("txt_in.input_embedder",),
    spelling=hunyuan_video.SPELLING,
    lora_spellings=trainers.HUNYUAN_VIDEO,
    renamed_on_load=hunyuan_video.FROM_TENCENT,
    norm_leaf="scale",
    latents="hunyuan_video",
    encoders=encoders("clip_l", "llama"),
    in_gguf="hyvid",
)
_VIDEO_15 = _VIDEO.variant(
    "hunyuan_video15",
    "HunyuanVideo 1.5",
    "^vision_in",
    spelling=hunyuan_video.SPELLING_1_5,
    latents="hunyuan_video15",
    encoders=_QWEN_AND_BYT5,
)
FAMILIES = (
    _VIDEO,
    _VIDEO.in_diffusers(
        InComfy.FAILS, "^context_embedder.token_refiner", lacks=("^time_guidance_embed|^clean_x_embedder",)
    ),
    _VIDEO_15,
    _VIDEO_15.in_diffusers(InComfy.FAILS, "^context_embedder.token_refiner", "^cond_type_embed"),
    _VIDEO.variant(
        "hunyuan_image",
        "HunyuanImage 2.1",
        shapes={"img_in.proj.weight": (None, 64, 1, 1)},
        spelling=None,
        latents="hunyuan_image",
        encoders=_QWEN_AND_BYT5,
    ),
    _VIDEO.variant(
        "hunyuan_image_refiner",
        "HunyuanImage 2.1 Refiner",
        shapes={"img_in.proj.weight": (None, 128, 1, 1, 1)},
        spelling=None,
        latents="hunyuan_image_refiner",
        encoders={},
    ),
    Family(
        "hunyuan_dit",
        "HunyuanDiT",
        ("^mlp_t5",),
        wins_over=("hunyuan3d21",),
        stacks=_SKIPS,
        no_packing=("extra_embedder.0",),
        latents="sd",
        encoders=encoders("hydit_clip", "mt5xl"),
    ),
    Family(
        "hunyuan3d2",
        "Hunyuan3D 2",
        ("^latent_in", "^double_blocks"),
        counted="single_blocks",
        stacks=(StackFacts("double_blocks", fixed_because="by their number ComfyUI tells the mini model"),),
        no_packing=("cond_in", "latent_in"),
        latents="hunyuan3d",
    ),
    Family(
        "hunyuan3d21",
        "Hunyuan3D 2.1",
        ("^t_embedder.mlp", "^blocks.N.attn1.k_norm"),
        stacks=_SKIPS,
        no_scales=("moe.gate",),
        no_packing=("x_embedder",),
        latents="hunyuan3d",
        no_blocks=("t_embedder",),
    ),
)
