"""Weightloom's Python API. Operations are lazy and return at once; only the sinks move data."""

from .disk.listing import find_models
from .errors import WeightloomError
from .ops.cast import cast
from .ops.combine import combine
from .ops.inspect import inspect
from .ops.load import load
from .ops.merging.weighted import merge
from .ops.metadata import edit_metadata
from .ops.pruning.prune import prune
from .ops.quantize import quantize
from .ops.rename import rename
from .ops.select import select
from .ops.to_comfy_keys import to_comfy_keys
from .report import Report
from .selector import select_keys
from .sinks.memory import hold, to_tensors
from .sinks.save import Saved, save
from .state_dict import StateDict

__all__ = [
    "Report",
    "Saved",
    "StateDict",
    "WeightloomError",
    "cast",
    "combine",
    "edit_metadata",
    "find_models",
    "hold",
    "inspect",
    "load",
    "merge",
    "prune",
    "quantize",
    "rename",
    "save",
    "select",
    "select_keys",
    "to_comfy_keys",
    "to_tensors",
]
