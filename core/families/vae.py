from .family import Family
from .stack_facts import StackFacts

FAMILIES = (
    Family(
        "vae",
        "VAE",
        ("^decoder.conv_in|^decoder.conv1|^decoder.conv_out|^taesd_decoder",),
        "vae",
        stacks=(StackFacts("*", fixed="ComfyUI builds it with fixed depths"),),
        honours_scales=False,
    ),
)
