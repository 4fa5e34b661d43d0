from .family import BlockList, Family, InComfy, Slot
from .spellings.unet import diffusers_names
from .stack_facts import StackFacts

_EACH_BLOCK, _BASE, _UNUSED = slice(None), "", ()
_AS_SD15: tuple[Slot, ...] = (slice(9), *[_UNUSED] * 3, slice(9, None), *[_UNUSED] * 3)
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
        StackFacts("*", fixed="its blocks differ in shape and are joined by skip connections"),
    ),
    diffusers_modules=diffusers_names,
    checkpoint_prefixes={"vae": "first_stage_model.", "clip": "cond_stage_model.transformer."},
    image_input="input_blocks.0.0.weight",
    block_lists=(
        BlockList("BASE, then one number a block", None, (_BASE, _EACH_BLOCK)),
        BlockList("SD 1.5's blocks, less IN09-11 and OUT09-11", 19, _AS_SD15),
        BlockList("BASE, then SD 1.5's blocks, less IN09-11 and OUT09-11", 19, (_BASE, *_AS_SD15)),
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
    image_input="conv_in.weight",
    diffusers_modules=None,
)
FAMILIES = (
    _SD,
    _SD.variant("sdxl", "SDXL", "^label_emb", checkpoint_prefixes={"vae": "first_stage_model."}),
    _UNET,
    _UNET.variant("sd.diffusers", "SD 1/2", "attn2", in_comfy=InComfy.CONVERTS),
    _UNET.variant("sdxl.diffusers", "SDXL", "^add_embedding", in_comfy=InComfy.CONVERTS, wins_over=("sd.diffusers",)),
)
