from dataclasses import replace

from .family import Family, InComfy, PruneRule

_UNET = Family(
    "SD 1/2",
    marks=("^input_blocks.N", "^time_embed.N"),
    checkpoint_prefixes={"VAE": "first_stage_model.", "CLIP": "cond_stage_model.transformer."},
    image_input="input_blocks.0.0.weight",
    prune_rules=(
        PruneRule(
            "*.transformer_blocks",
            refuse=False,
            reason="ComfyUI recognises this UNet only with the inner depths of a published variant, such as SSD-1B",
        ),
        PruneRule("*", refuse=True, reason="its blocks differ in shape and are joined by skip connections"),
    ),
)
_DIFFUSERS = replace(
    _UNET,
    name="UNet",
    marks=("^down_blocks.N", "^time_embedding", "^conv_in"),
    image_input="conv_in.weight",
    diffusers_names=True,
    in_comfy=InComfy.CONVERTS,
)

FAMILIES = (
    replace(_UNET, name="SDXL", marks=(*_UNET.marks, "^label_emb"), checkpoint_prefixes={"VAE": "first_stage_model."}),
    _UNET,
    replace(_DIFFUSERS, name="SDXL", marks=(*_DIFFUSERS.marks, "^add_embedding")),
    replace(_DIFFUSERS, name="SD 1/2", marks=(*_DIFFUSERS.marks, "attn2")),
    replace(_DIFFUSERS, in_comfy=InComfy.FAILS),
)
