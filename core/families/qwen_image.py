from .family import Family

FAMILIES = (
    Family("Qwen-Image", marks=("^txt_norm", "^img_in", "img_mod"), keep_wide=("transformer_blocks.0.img_mod.1",)),
)
