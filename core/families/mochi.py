from .family import Family, PruneRule

FAMILIES = (
    Family("Mochi", marks=("^t5_yproj",), prune_rules=(PruneRule("*", True, "ComfyUI always builds 48 blocks"),)),
)
