"""The nodes: a schema and one call each. Only `nodes/comfy` touches ComfyUI."""

from .bridges import ToModel
from .editing import Combine, Metadata, Rename, Select, ToComfyKeys
from .load import Load
from .merging import Merge
from .node import Node
from .precision import Cast, Quantize
from .pruning import Prune
from .save import Save
from .viewing import Hold, Inspect

NODES: tuple[type[Node], ...] = (
    *(Load, Inspect, Hold, Save),
    *(Cast, Quantize, Prune),
    *(Merge,),
    *(Select, Rename, Combine, Metadata, ToComfyKeys),
    *(ToModel,),
)
NODE_CLASS_MAPPINGS = {f"Weightloom{node.__name__}": node for node in NODES}
NODE_DISPLAY_NAME_MAPPINGS = {name: f"{node.TITLE} (Weightloom)" for name, node in NODE_CLASS_MAPPINGS.items()}
