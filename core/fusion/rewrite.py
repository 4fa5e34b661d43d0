"""Replaces the steps of a job with fused ones."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from importlib import import_module

from ..engine import Step
from ..engine.plan import inputs_first
from ..quant.gguf.blocks import ScaleSearch
from ..steps.casts import Round
from ..steps.rounding.grids import NumberGrid
from ..steps.rounding.nearest import NearestFloats
from ..steps.rounding.neighbours import NeighbourCodes
from ..steps.scales import Peak
from ..steps.trimming import LowerCounts, TiesEnd, Trimmed, UpperCounts
from ..steps.voting import vote
from .terms import DTYPES, Sum, as_sum, is_sum

# What each module of kernels saves, roughly, in nanoseconds for each value that a step of its kind reads.
_SAVINGS = {"sums": 0.5, "casts": 1, "edits": 5, "ties": 1, "blocks": 30}


def fused(outputs: Mapping[str, Step]) -> dict[str, Step]:
    order = inputs_first(list(outputs.values()))
    readers = Counter([*outputs.values(), *(parent for step in order for parent in step.parents)])
    twins: dict[Step, Step] = {}
    inlined: dict[Step, Sum] = {}  # those that each reader works out for itself
    for step in order:
        twin = step.with_parents([twins[it] for it in step.parents]) if step.parents else step
        if name := _kernels_for(step):
            operands = [inlined.get(it) or Sum.of(twins[it]) for it in step.inputs]
            if is_sum(step):
                operands = [as_sum(twin, operands)]
                if readers[step] == 1 or operands[0].bytes_per_value <= 4:  # no more to hold than the result would be
                    inlined[step] = operands[0]
            twin = import_module(f".kernels.{name}", __package__).fused(twin, operands)
        twins[step] = twin
    return {key: twins[step] for key, step in outputs.items()}


def time_saved(outputs: Iterable[Step]) -> dict[str, float]:
    """Roughly how many nanoseconds each module of kernels would save, for those that the outputs could use."""
    savings: dict[str, float] = defaultdict(float)
    for step in inputs_first(list(outputs)):
        if name := _kernels_for(step):
            savings[name] += _SAVINGS[name] * sum(it.numel for it in step.inputs)
    return savings


def _kernels_for(step: Step) -> str | None:
    function = getattr(step, "function", None)
    if is_sum(step):
        return "sums"
    if isinstance(step, Peak) or (isinstance(step, Round | NearestFloats) and step.dtype in DTYPES[1:]):
        return "casts"
    if isinstance(step, NeighbourCodes) and step.is_edit and isinstance(step.grid, NumberGrid):
        return "edits"
    if isinstance(step, UpperCounts | LowerCounts | TiesEnd | Trimmed) or getattr(function, "func", None) is vote:
        return "ties"
    return "blocks" if isinstance(function, ScaleSearch) else None
