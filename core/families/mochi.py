from .family import Family
from .stack_facts import StackFacts

FAMILIES = (
    Family("mochi", "Mochi", ("^t5_yproj",), stacks=(StackFacts("*", fixed="ComfyUI always builds 48 blocks"),)),
)
