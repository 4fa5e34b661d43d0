"""The nodes: a schema and one call each."""

from .block_weights import BlockWeights
from .bridges import FromModel, ToCheckpoint, ToClip, ToModel, ToVae
from .editing import Combine, Metadata, Rename, Select, ToComfyKeys, ToDiffusersKeys
from .grids import PictureGrid, SampleGrid
from .load import Load
from .loras import BakeLora, ConvertLora, ExtractLora, MergeLoras, ResizeLora
from .merging import AddDifference, Blend, Merge, MergeByPrompts, MergeDeltas
from .node import Node
from .precision import Cast, Quantize, QuantizeToBudget
from .profiles import AddProfiles, Calibrate, LoadProfile, SaveProfile
from .pruning import Prune, Repair
from .save import Save
from .sweeping import Sweep
from .viewing import Compare, FindIngredients, Hold, Inspect

NODES: tuple[type[Node], ...] = (
    *(Load, Inspect, Compare, Hold, Save),
    *(Cast, Quantize, QuantizeToBudget, Prune),
    *(Calibrate, AddProfiles, SaveProfile, LoadProfile),
    *(Merge, Blend, AddDifference, MergeDeltas, BlockWeights, BakeLora, ExtractLora),
    *(Select, Rename, Combine, Metadata, ToComfyKeys),
    *(ToModel, ToCheckpoint, ToClip, ToVae, FromModel),
    *(ToDiffusersKeys, MergeLoras, ResizeLora, ConvertLora),
    *(Sweep, SampleGrid, Repair),
    *(MergeByPrompts, FindIngredients, PictureGrid),
)
NODE_CLASS_MAPPINGS = {f"Weightloom{node.__name__}": node for node in NODES}
NODE_DISPLAY_NAME_MAPPINGS = {name: f"{node.TITLE} (Weightloom)" for name, node in NODE_CLASS_MAPPINGS.items()}
