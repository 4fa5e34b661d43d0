from .family import Family, PruneRule

FAMILIES = (
    Family(
        "VAE",
        "vae",
        marks=("^decoder.conv_in|^decoder.conv1|^decoder.conv_out|^taesd_decoder",),
        honours_scales=False,
        prune_rules=(PruneRule("*", refuse=True, reason="ComfyUI builds it with fixed depths"),),
    ),
)
