from .family import Family

FAMILIES = (
    Family("qwen_image", "Qwen-Image", ("^txt_norm", "^img_in", "img_mod"), spared=("transformer_blocks.0.img_mod.1",)),
)
