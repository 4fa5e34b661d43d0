"""Formats that are codes times a scale."""

import math
from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import E4M3, E5M2, FP32, INT8, DType
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Whole
from ..steps.grids import INT8_GRID, Grid
from ..steps.rounding import widened
from ..steps.scales import MultiplyByScales, ScaledCodes, TensorScale
from ..steps.snapping import Rounding, Snap
from .codec import Format
from .names import FULL_PRECISION, SCALE, SCALE_NAMES, TAG_FORMATS

_TINY = torch.finfo(torch.float32).tiny
_ROW_DRIFT = (0.9, 1 + 0.5 / INT8_GRID.limit)  # within which a row keeps its scale: its peak loses half a code at most


def times_scales(tensor: QuantizedTensor, part: str = SCALE, tile: tuple[int, int] = (1, 1)) -> Step:
    """`tile` is the rows and columns that share a scale, where there are several."""
    return MultiplyByScales(widened(tensor.codes.data), tensor.parts[part].values, math.prod(tensor.shape[1:]), tile)


def narrowest(tensor: LazyTensor) -> Step:
    """A scale needs the whole tensor in memory, and the stored form is smaller than the values."""
    return tensor.data if isinstance(tensor, PlainTensor) and 16 <= tensor.dtype.bits <= 32 else tensor.values


def peaks(flat: torch.Tensor, run: int) -> torch.Tensor:
    """The largest magnitude in each run of values."""
    runs = flat.view(-1, run)
    return torch.maximum(-runs.amin(1), runs.amax(1)).float().abs()


def source_of(tensor: LazyTensor, rounding: Rounding) -> LazyTensor | None:
    """The narrow tensor whose grid is worth keeping: a value that stays on it is not rounded a second time."""
    return None if rounding.mode == "nearest" else tensor.narrow_source


def scales_of(
    source: LazyTensor | None, encodings: tuple[str, ...], names: tuple[str, ...] = SCALE_NAMES
) -> Step | None:
    if isinstance(source, QuantizedTensor) and source.encoding in encodings and source.decode:
        return next(source.parts[name].values for name in names if name in source.parts)
    return None


def aligned(needed: Step, old: Step, label: str) -> Step:
    """The least scale that is large enough and a power of two times the old one. Floats keep their grid under it."""

    def align(needed: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        scale = old * (needed.double() / old * (1 - 1e-6)).log2().ceil().exp2().float()
        return scale if _TINY <= float(scale) < math.inf else needed

    return Whole(align, [needed, old], 1, label)


def _fp8(dtype: DType, tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    limit, label, name = torch.finfo(dtype.carrier).max, rounding.label, f"{dtype.name}_scaled"
    source = tensor if tensor.encoding == name else source_of(tensor, rounding)
    old_scale = scales_of(source, (f"{E4M3.name}_scaled", f"{E5M2.name}_scaled"))
    if source and source.encoding in (E4M3.name, E5M2.name, "mxfp8"):
        old_scale = PlainTensor.of(torch.ones(1), label).data

    scale: Step = TensorScale(narrowest(tensor), limit, label)
    codes: Step
    if old_scale and tensor.encoding in (name, dtype.name):  # its codes will do
        scale, codes = old_scale, tensor.data_steps[""]
    elif old_scale or tensor.unedited or rounding.mode == "stochastic":
        scale = aligned(scale, old_scale, label) if old_scale else scale
        codes = Snap(tensor.values, tensor.unedited, Grid.of(dtype.carrier, limit), rounding, scale, dtype.carrier)
    else:
        codes = ScaledCodes(tensor.values, scale, dtype.carrier, label)
    return QuantizedTensor(
        tensor.shape,
        name,
        PlainTensor(tensor.shape, dtype, codes),
        {SCALE: PlainTensor((), FP32, scale)},
        # Otherwise some GPUs also round the activations to fp8, with a scale that nobody calibrated.
        {"format": TAG_FORMATS[dtype], FULL_PRECISION: True},
        times_scales,
    )


def row_scales(values: Step, rows: int, old: Step | None, least: float, label: str) -> Step:
    def choose(flat: torch.Tensor, *old: torch.Tensor) -> torch.Tensor:
        needed = (peaks(flat, len(flat) // rows) / INT8_GRID.limit).clamp(min=least)
        if not old:
            return needed
        drift = needed / old[0]
        return torch.where((_ROW_DRIFT[0] <= drift) & (drift <= _ROW_DRIFT[1]), old[0], needed)

    return Whole(choose, [values, *([old] if old else [])], rows, label)


def int8_codes(values: Step, unedited: Step | None, scales: Step, rounding: Rounding) -> Step:
    def nearest(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (rows / scales).round_().clamp_(-INT8_GRID.limit, INT8_GRID.limit)

    if unedited or rounding.mode == "stochastic":
        return Snap(values, unedited, INT8_GRID, rounding, scales, torch.int8)
    return Blockwise(nearest, [values, scales], scales.numel, values.numel // scales.numel, rounding.label, torch.int8)


def int8_layer(shape: tuple[int, ...], codes: Step, scales: Step) -> QuantizedTensor:
    return QuantizedTensor(
        shape,
        "int8_per_row",
        PlainTensor(shape, INT8, codes),
        {SCALE: PlainTensor((shape[0], 1), FP32, scales)},
        {"format": TAG_FORMATS[INT8]},
        partial(times_scales, tile=(1, shape[1])),
    )


def _int8_per_row(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    if own := scales_of(tensor, ("int8_per_row",)):  # only its spelling changes
        return int8_layer(tensor.shape, tensor.data_steps[""], own)
    old = scales_of(source_of(tensor, rounding), ("int8_per_row", "int8_scaled"))
    scales = row_scales(narrowest(tensor), tensor.shape[0], old, _TINY, rounding.label)
    return int8_layer(tensor.shape, int8_codes(tensor.values, tensor.unedited, scales, rounding), scales)


FORMATS = (
    Format("fp8_e4m3fn_scaled", partial(_fp8, E4M3), needs="any ComfyUI from 0.3.64"),
    Format("fp8_e5m2_scaled", partial(_fp8, E5M2)),
    Format("int8_per_row", _int8_per_row),
)
