"""What the outer layers use besides the API. Unlike the names in `core` itself, these may change in any release."""

from .basics import limits
from .basics.json_text import parse_object
from .basics.printable import printable
from .basics.source_file import SourceFile
from .basics.wording import counted, require_choice, shape_text, size_text, some, suggestion
from .engine import Progress, Step, Workspace
from .families import BY_ID, CONVERTIBLE
from .files.containers import CONTAINERS, container_for, is_gguf, read_file
from .files.containers.gguf.types import PACKED_TYPES
from .files.containers.gguf.writer import loaders_doubt
from .files.frozen import MappedRange
from .files.layers.spell import QUANT_LAYOUTS, spell_out
from .files.listing import is_weights, originals, walk
from .files.load import files_of, find_entry
from .files.mapping import MappedFile, Mapper, Places, map_privately
from .files.paths import relative_parts, require_portable
from .files.saving.file_plan import shard_limit
from .files.saving.target import IF_EXISTS, Losses, candidates, check_space, folder_for
from .files.shards import find_set, is_index, stem_of
from .files.side_files import STANDARD_STEMS, find_side_files
from .measure.budget import DEFAULT_FORMATS
from .measure.options import BUDGET_FORMATS
from .measure.repair import check_repairable
from .model.dtypes import BF16, BY_NAME, BY_TORCH, E4M3, E5M2
from .model.loadability import checkpoint_faults, comfy_faults, comfy_warnings
from .model.matching import match_keys, pair_components
from .model.modelspec import borrowed_credit
from .model.prefixes import DIFFUSION
from .model.tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor
from .ops.cast import CAST_DTYPES, unrounded, without_blocks
from .ops.checkpoints import as_checkpoint
from .ops.combine import MODES
from .ops.loras.convert import LORA_FAMILIES, SPELLINGS
from .ops.loras.extract import LORA_DTYPES
from .ops.loras.resize import MEASURES
from .ops.merging.lineup import ON_MISMATCH
from .ops.merging.methods import BLENDS, DELTAS, DIFFERENCES
from .ops.pruning.prune import DROPPED
from .ops.pruning.strips import strips
from .ops.quantize import is_foreign
from .ops.rename import MATCHES
from .ops.select import standalone
from .quant import FORMATS, Mix, is_legacy
from .quant.gguf.blocks import block_tensor
from .quant.gguf.plain import dtype_in_gguf
from .quant.names import INPUT_SCALE, LEGACY_PARTS, MARKER, SCALE_NAMES, TAG
from .ratios import per_key
from .ratios.bars import curve_view
from .ratios.rules import LIMIT
from .steps.devices import DEVICES
from .steps.functions import Whole
from .steps.neighbours import ROUNDINGS
from .steps.pieces import Pieces
from .steps.sources import Source

__all__ = [
    "BF16",
    "BLENDS",
    "BUDGET_FORMATS",
    "BY_ID",
    "BY_NAME",
    "BY_TORCH",
    "CAST_DTYPES",
    "CONTAINERS",
    "CONVERTIBLE",
    "DEFAULT_FORMATS",
    "DELTAS",
    "DEVICES",
    "DIFFERENCES",
    "DIFFUSION",
    "DROPPED",
    "E4M3",
    "E5M2",
    "FORMATS",
    "IF_EXISTS",
    "INPUT_SCALE",
    "LEGACY_PARTS",
    "LIMIT",
    "LORA_DTYPES",
    "LORA_FAMILIES",
    "MARKER",
    "MATCHES",
    "MEASURES",
    "MODES",
    "ON_MISMATCH",
    "PACKED_TYPES",
    "QUANT_LAYOUTS",
    "ROUNDINGS",
    "SCALE_NAMES",
    "SPELLINGS",
    "STANDARD_STEMS",
    "TAG",
    "BlockTensor",
    "LazyTensor",
    "Losses",
    "MappedFile",
    "MappedRange",
    "Mapper",
    "Mix",
    "Pieces",
    "Places",
    "PlainTensor",
    "Progress",
    "QuantizedTensor",
    "Source",
    "SourceFile",
    "Step",
    "Whole",
    "Workspace",
    "as_checkpoint",
    "block_tensor",
    "borrowed_credit",
    "candidates",
    "check_repairable",
    "check_space",
    "checkpoint_faults",
    "comfy_faults",
    "comfy_warnings",
    "container_for",
    "counted",
    "curve_view",
    "dtype_in_gguf",
    "files_of",
    "find_entry",
    "find_set",
    "find_side_files",
    "folder_for",
    "is_foreign",
    "is_gguf",
    "is_index",
    "is_legacy",
    "is_weights",
    "limits",
    "loaders_doubt",
    "map_privately",
    "match_keys",
    "originals",
    "pair_components",
    "parse_object",
    "per_key",
    "printable",
    "read_file",
    "relative_parts",
    "require_choice",
    "require_portable",
    "shape_text",
    "shard_limit",
    "size_text",
    "some",
    "spell_out",
    "standalone",
    "stem_of",
    "strips",
    "suggestion",
    "unrounded",
    "walk",
    "without_blocks",
]
