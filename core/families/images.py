"""Other transformers for pictures."""

from .family import Family, InComfy, encoders
from .spellings import pixart, qwen_image, sd3
from .stack_facts import StackFacts

_SD3 = Family(
    "sd3",
    "SD3",
    ("^joint_blocks.N.context_block",),
    stacks=(StackFacts("*", fixed_because="ComfyUI derives its depth from its width"),),
    no_packing=("context_embedder", "y_embedder.mlp.0"),
    spelling=sd3.spelling,
    latents="flux",
    vae_prefix="first_stage_model.",
    encoders=encoders("clip_l", "clip_g", "t5xxl"),
)
_PIXART = Family(
    "pixart",
    "PixArt",
    ("^t_block.N", "^y_embedder"),
    counted="blocks",
    spelling=pixart.SPELLING,
    latents="sd",
    encoders=encoders("t5xxl"),
    honours_encoder_scales=False,
)
_QWEN_IMAGE = Family(
    "qwen_image",
    "Qwen-Image",
    ("^txt_norm", "^img_in", "img_mod"),
    counted="transformer_blocks",
    spared=("transformer_blocks.0.img_mod.1",),
    no_packing=("img_in",),
    spelling=qwen_image.SPELLING,
    latents="wan21",
    encoders=encoders("qwen25_7b"),
)
_PIXEL_DIT = Family(
    "pixel_dit",
    "PixelDiT",
    ("pixel_embedder", "patch_blocks"),
    spared=("pixel_blocks", "gate_modules"),
    no_scales=("adaLN_modulation.0",),
    no_packing=("content_proj",),
    latents="pixels",
    encoders=encoders("gemma2_2b"),
    honours_encoder_scales=False,
)
FAMILIES = (
    _SD3,
    _SD3.in_diffusers(InComfy.CONVERTS, "^pos_embed.proj", "^transformer_blocks.N.attn.add_q_proj"),
    _PIXART,
    _PIXART.in_diffusers(InComfy.CONVERTS, "^adaln_single", "^pos_embed.proj"),
    _QWEN_IMAGE,
    _QWEN_IMAGE.variant(
        "mage_flow",
        "Mage-Flow",
        shapes={"txt_norm.weight": (2560,), "proj_out.weight": (128, None)},
        latents="flux2",
        encoders=encoders("qwen3vl_4b"),
    ),
    _QWEN_IMAGE.variant("lens", "Lens", "img_mlp.w1", spelling=None, latents="flux2", encoders=encoders("gpt_oss")),
    _PIXEL_DIT,
    _PIXEL_DIT.variant("pid", "PiD", "lq_proj"),
    Family(
        "auraflow",
        "AuraFlow",
        ("^double_layers.N.attn.w1q",),
        counted="double_layers|single_layers",
        no_packing=("cond_seq_linear",),
        latents="sd",
        encoders=encoders("pile_t5xl"),
    ),
    Family("hidream", "HiDream-I1", ("^caption_projection.N.linear",), no_scales=("ff_i.gate",), latents="flux"),
    Family("hidream_o1", "HiDream-O1", ("^t_embedder1", "^x_embedder.proj1"), latents="pixels"),
    Family(
        "joyimage",
        "JoyImage",
        ("^double_blocks.N.attn.img_attn_qkv",),
        counted="double_blocks",
        latents="wan21",
        encoders=encoders("qwen3vl_8b"),
        honours_encoder_scales=False,
    ),
    Family(
        "ideogram4",
        "Ideogram 4",
        ("^embed_image_indicator",),
        counted="layers",
        no_scales=("embed_image_indicator",),
        no_packing=("input_proj",),
        latents="flux2",
        encoders=encoders("qwen3vl_8b"),
    ),
    Family(
        "krea2",
        "Krea 2",
        ("^txtfusion.projector",),
        counted="blocks",
        no_packing=("first", "txtfusion.projector"),
        latents="wan21",
        encoders=encoders("qwen3vl_4b"),
    ),
    Family(
        "ernie_image",
        "ERNIE-Image",
        ("^layers.N.mlp.linear_fc2", "^x_embedder"),
        latents="flux2",
        encoders=encoders("ministral3_3b"),
    ),
)
