import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, require_choice
from ...engine import Progress, Step
from ...files.memory import to_tensors
from ...lora.adapters import BESIDE_FACTORS, Adapter
from ...lora.changes import change_of
from ...model.dtypes import FP32
from ...model.state_dict import StateDict
from ...model.tensor import PlainTensor
from ...steps.functions import Whole
from . import svd
from .describe import ranks_text
from .files import adapters_of, as_lora, with_common_names
from .respelling import is_bare
from .sums import dtype_of, shape_of

# How many of the singular values to keep. After them comes the norm of any that were not worked out.
MEASURES: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "squared_norm": lambda values, keep: (values.square().cumsum(0) < keep * values.square().sum()).sum() + 1,
    "sum": lambda values, keep: (values.cumsum(0) < keep * values.sum()).sum() + 1,
    "ratio": lambda values, keep: (values[:-1] > (1 - keep) * values[0]).sum(),
}


def resize_lora(
    lora: StateDict,
    rank: int = 32,
    keep: float = 1.0,
    measure: str = "squared_norm",
    conv_rank: int = 0,
    *,
    label: str = "Resize LoRA",
    progress: Progress | None = None,
) -> StateDict:
    """The best LoRA of at most that rank. With `keep` below 1, it reads the LoRA at once, to choose each rank."""
    require_choice("measure", measure, MEASURES)
    if rank < 1 or conv_rank < 0 or not 0 < keep <= 1:
        raise WeightloomError("`rank` must be 1 or more, `conv_rank` 0 or more, and `keep` above 0 and at most 1.")
    report = Report()
    (adapters,), _ = with_common_names([lora], [adapters_of(lora, "lora", report)], report, label)
    limits = {
        number: limit
        for number, adapter in enumerate(adapters)
        if (limit := _limit(adapter, conv_rank if conv_rank and _has_kernel(adapter) else rank))
    }
    if not limits:
        kinds = ", ".join(sorted({adapter.kind_name for adapter in adapters}))
        raise WeightloomError(
            f"{lora.name} holds only {kinds}, which has no rank to lower. Bake it into a model, then use Extract LoRA."
        )
    if keep < 1:
        spectra = {str(number): _spectrum(adapters[number], limit, measure, label) for number, limit in limits.items()}
        for name, values in to_tensors(StateDict(spectra), progress=progress).items():
            limits[int(name)] = max(1, min(limits[int(name)], int(MEASURES[measure](values.double(), keep))))
    changed = {number: it for number, it in limits.items() if it != _plain_rank(adapters[number])}
    resized = [_resized(it, changed[n], label) if n in changed else it for n, it in enumerate(adapters)]
    report.add("Resized", f"{len(changed):,} of {counted(len(adapters), 'module')}")
    report.add("Ranks", f"{ranks_text(adapters)} -> {ranks_text(resized)}")
    return as_lora(resized, [lora], report, label, if_larger="Lower `rank`, or keep the original.")


def _has_kernel(adapter: Adapter) -> bool:
    return "mid" in adapter.parts or math.prod((adapter.shape or ())[2:]) > 1


def _plain_rank(adapter: Adapter) -> int | None:
    return adapter.rank if adapter.parts.keys() - {"alpha", *BESIDE_FACTORS} == {"up", "down"} else None


def _limit(adapter: Adapter, rank: int) -> int:
    """The highest rank that the adapter may get, or 0 if it is to stay as it is."""
    if adapter.shape is None or len(adapter.shape) < 2 or is_bare(adapter):
        return 0
    rows, columns = adapter.shape[0], math.prod(adapter.shape[1:])
    limit = min(rank, rows, columns, _plain_rank(adapter) or rank)
    return 0 if "diff" in adapter.parts and limit * (rows + columns) >= rows * columns else limit


def _decomposition(adapter: Adapter, rank: int, label: str) -> tuple[Callable[..., svd.Svd], Sequence[Step]]:
    name = f"{adapter.module.spelled} in the LoRA of {label}"

    def of_factors(*flats: torch.Tensor) -> svd.Svd:
        parts = adapter.shaped(flats)
        scale = adapter.scale * (float(parts["alpha"]) / len(parts["down"]) if "alpha" in parts else 1)
        return svd.of_product(parts["up"].flatten(1) * scale, parts["down"].flatten(1), name)

    if _plain_rank(adapter):
        return of_factors, adapter.steps
    return lambda flat: svd.of_matrix(flat.view(shape_of(adapter)[0], -1), rank, name), [change_of(adapter, label)]


def _spectrum(adapter: Adapter, limit: int, measure: str, label: str) -> PlainTensor:
    """The largest singular values, then the norm of the rest. The `sum` measure needs all of them computed."""
    shape = shape_of(adapter)
    count = min(_plain_rank(adapter) or (shape[0] if measure == "sum" else limit), shape[0], math.prod(shape[1:]))
    decompose, inputs = _decomposition(adapter, count, label)

    def values(*flats: torch.Tensor) -> torch.Tensor:
        found = decompose(*flats)
        rest = (found.norm**2 - found.values[:count].square().sum()).clamp(min=0).sqrt()
        return torch.cat([found.values[:count], rest[None] * (_plain_rank(adapter) is None and measure != "sum")])

    return PlainTensor((count + 1,), FP32, Whole(values, inputs, count + 1, label, copies=3))


def _resized(adapter: Adapter, rank: int, label: str) -> Adapter:
    factors = svd.truncated(*_decomposition(adapter, rank, label), shape_of(adapter), rank, dtype_of([adapter]), label)
    others = {name: part for name, part in adapter.parts.items() if name in BESIDE_FACTORS}
    return replace(adapter, parts=factors | others, scale=1.0)
