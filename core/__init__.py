"""Weightloom's Python API. Operations are lazy and return at once; only the sinks move data."""

from .basics.errors import WeightloomError
from .basics.report import Report
from .files.listing import find_models
from .files.load import load
from .files.memory import hold, to_tensors
from .files.saving.planned import Saved
from .files.saving.save import save
from .measure.budget import quantize_to_budget
from .measure.compare import Comparison, compare
from .measure.ingredients.findings import Ingredients
from .measure.ingredients.search import find_ingredients
from .measure.listening import listening
from .measure.profile_files import load_profile, save_profile
from .measure.repair.repair import repair
from .measure.repair.stepping import recording
from .model.profile import Profile
from .model.selector import select_keys
from .model.state_dict import StateDict
from .ops.cast import cast
from .ops.combine import combine
from .ops.inspect import inspect
from .ops.loras.bake import bake_lora
from .ops.loras.convert import convert_lora
from .ops.loras.extract import extract_lora
from .ops.loras.merge import merge_loras
from .ops.loras.resize import resize_lora
from .ops.merging.blend import blend
from .ops.merging.by_prompts import merge_by_prompts
from .ops.merging.deltas import merge_deltas
from .ops.merging.difference import add_difference
from .ops.merging.weighted import merge
from .ops.metadata import edit_metadata
from .ops.pruning.prune import prune
from .ops.quantizing.quantize import quantize
from .ops.rename import rename
from .ops.select import select
from .ops.to_comfy_keys import to_comfy_keys
from .ops.to_diffusers_keys import to_diffusers_keys
from .ratios import BlockWeights

__all__ = [
    "BlockWeights",
    "Comparison",
    "Ingredients",
    "Profile",
    "Report",
    "Saved",
    "StateDict",
    "WeightloomError",
    "add_difference",
    "bake_lora",
    "blend",
    "cast",
    "combine",
    "compare",
    "convert_lora",
    "edit_metadata",
    "extract_lora",
    "find_ingredients",
    "find_models",
    "hold",
    "inspect",
    "listening",
    "load",
    "load_profile",
    "merge",
    "merge_by_prompts",
    "merge_deltas",
    "merge_loras",
    "prune",
    "quantize",
    "quantize_to_budget",
    "recording",
    "rename",
    "repair",
    "resize_lora",
    "save",
    "save_profile",
    "select",
    "select_keys",
    "to_comfy_keys",
    "to_diffusers_keys",
    "to_tensors",
]
