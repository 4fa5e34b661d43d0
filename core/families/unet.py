from .family import BlockList, Family, InComfy, Slot, encoders
from .spellings import trainers, unet
from .stack_facts import StackFacts

_EACH_BLOCK, _BASE, _UNUSED = slice(None), "", ()
_AS_SD15: tuple[Slot, ...] = (slice(9), *[_UNUSED] * 3, slice(9, None), *[_UNUSED] * 3)
_SD15_ATTENTION = (slice(1, 3), slice(4, 6), slice(7, 9), slice(12, 13), slice(16, None))
_SD = Family(
    "sd",
    "SD 1/2",
    ("^input_blocks.N", "^time_embed.N"),
    stacks=(
        StackFacts("middle_block", is_one_block=True),
        StackFacts(
            "*.transformer_blocks",
            caution="ComfyUI recognises this UNet only with the inner depths of a published variant, such as SSD-1B",
        ),
        StackFacts("*", fixed_because="its blocks differ in shape and are joined by skip connections"),
    ),
    spelling=unet.spelling,
    lora_spellings=trainers.UNET,
    no_scales=("cc_projection",),
    blocks_in_convolutions=True,
    in_gguf="sd1",
    no_packing=("label_emb.0.0", *(f"input_blocks.{n}.1.transformer_blocks.0.attn2.to_k" for n in (1, 3, 4))),
    latents="sd",
    vae_prefix="first_stage_model.",
    encoders={"clip_l": "cond_stage_model.transformer.", "clip_h": "cond_stage_model.model."},
    outside=("cc_projection.",),
    image_input="input_blocks.0.0.weight",
    block_lists=(
        BlockList("BASE, then one number a block", None, (_BASE, _EACH_BLOCK)),
        BlockList("SD 1.5's blocks, less IN09-11 and OUT09-11", 19, _AS_SD15),
        BlockList("BASE, then SD 1.5's blocks, less IN09-11 and OUT09-11", 19, (_BASE, *_AS_SD15)),
        BlockList("BASE, then the blocks with attention", 25, (_BASE, *_SD15_ATTENTION)),
        BlockList("BASE, then the blocks with attention", 19, (_BASE, slice(4, 6), slice(7, 16))),
    ),
    with_first_block=("time_embed.", "label_emb."),
    with_last_block=("out.",),
)
_UNET = _SD.in_diffusers(
    InComfy.FAILS,
    "^down_blocks.N",
    "^time_embedding",
    "^conv_in",
    id="unet.diffusers",
    name="UNet",
    lacks=("^controlnet_down_blocks",),
    image_input="conv_in.weight",
    spelling=None,
)
_SDXL = _SD.variant(
    "sdxl",
    "SDXL",
    "^label_emb.N",
    in_gguf="sdxl",
    encoders={"clip_l": "conditioner.embedders.0.transformer.", "clip_g": "conditioner.embedders.1.model."},
)
_SVD = _SD.variant("svd", "Stable Video Diffusion", "time_stack", wins_over=("sdxl", "sd2"), encoders={})
_FOUR_CHANNELS = {"conv_out.weight": (4, None, 3, 3)}
_SV3D_VAE = "conditioner.embedders.1.encoder."
_MAPPERS, _CASCADE_CLIP = ("mapper", "mapper_sca", "mapper_crp"), encoders("clip_g", under="text_encoder.")
FAMILIES = (
    _SD,
    _SDXL,
    _SD.variant(
        "sdxl_refiner",
        "SDXL Refiner",
        shapes={"label_emb.0.0.weight": (1536, 2560)},
        wins_over=("sdxl",),
        encoders={"clip_g": "conditioner.embedders.0.model."},
    ),
    _SD.variant(
        "sd2",
        "SD 2",
        shapes={"input_blocks.1.1.transformer_blocks.0.attn2.to_k.weight": (None, 1024)},
        wins_over=("sdxl",),
        encoders={"clip_h": "cond_stage_model.model."},
    ),
    _SVD,
    _SVD.variant("sv3d_u", "SV3D", shapes={"label_emb.0.0.weight": (None, 256)}, vae_prefix=_SV3D_VAE),
    _SVD.variant("sv3d_p", "SV3D", shapes={"label_emb.0.0.weight": (None, 1280)}, vae_prefix=_SV3D_VAE),
    Family(
        "cascade_b",
        "Stable Cascade B",
        ("^clf", "^clip_mapper"),
        spared=_MAPPERS,
        no_packing=("down_blocks.1.0.channelwise.0",),
        latents="cascade_a",
        encoders=_CASCADE_CLIP,
    ),
    Family(
        "cascade_c",
        "Stable Cascade C",
        ("^clf", "^clip_txt_mapper"),
        spared=_MAPPERS,
        latents="cascade_c",
        encoders=_CASCADE_CLIP,
    ),
    _UNET,
    _UNET.variant(
        "sd.diffusers",
        "SD 1/2",
        "attn2",
        fixed_shapes=_FOUR_CHANNELS,
        in_comfy=InComfy.CONVERTS,
        spelling=unet.spelling,
    ),
    _UNET.variant(
        "sdxl.diffusers",
        "SDXL",
        "^add_embedding",
        in_comfy=InComfy.CONVERTS,
        fixed_shapes=_FOUR_CHANNELS,
        wins_over=("sd.diffusers",),
        encoders=_SDXL.encoders,
        spelling=unet.spelling,
    ),
)
