"""Formats that are codes times a scale, in plain torch."""

import math
from functools import partial

import torch

from ...dtypes import E4M3, E5M2, FP32, INT8, DType
from ...engine import Step
from ...steps.functions import RowWise, Whole
from ...steps.rounding import widened
from ...steps.scales import MultiplyByScales, ScaledCodes, TensorScale
from ...tensor import LazyTensor, PlainTensor, QuantizedTensor
from .format import Format
from .names import FULL_PRECISION, SCALE, TAG_FORMATS

_INT8_LIMIT = 127


def times_scales(tensor: QuantizedTensor, part: str = SCALE, tile: tuple[int, int] = (1, 1)) -> Step:
    """`tile` is the rows and columns that share a scale, where there are several."""
    return MultiplyByScales(widened(tensor.codes.data), tensor.parts[part].values, math.prod(tensor.shape[1:]), tile)


def _narrowest(tensor: LazyTensor) -> Step:
    """A scale needs the whole tensor in memory, and the stored form is smaller than the values."""
    return tensor.data if isinstance(tensor, PlainTensor) and tensor.dtype.bits <= 32 else tensor.values


def _fp8(dtype: DType, tensor: LazyTensor, label: str) -> QuantizedTensor:
    limit = torch.finfo(dtype.carrier).max
    scale = TensorScale(_narrowest(tensor), limit, label)
    codes = ScaledCodes(tensor.values, scale, dtype.carrier, label)
    return QuantizedTensor(
        tensor.shape,
        f"{dtype.name}_scaled",
        PlainTensor(tensor.shape, dtype, codes),
        {SCALE: PlainTensor((), FP32, scale)},
        # Otherwise some GPUs also round the activations to fp8, with a scale that nobody calibrated.
        {"format": TAG_FORMATS[dtype], FULL_PRECISION: True},
        times_scales,
    )


def _int8_per_row(tensor: LazyTensor, label: str) -> QuantizedTensor:
    rows, columns = tensor.shape

    def row_scales(flat: torch.Tensor) -> torch.Tensor:
        low, high = flat.view(rows, columns).amin(1), flat.view(rows, columns).amax(1)
        return (torch.maximum(-low, high) / _INT8_LIMIT).clamp(min=torch.finfo(torch.float32).tiny)

    def encode(which: slice, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (values / scales[which, None]).round_().clamp_(-_INT8_LIMIT, _INT8_LIMIT)

    scales = Whole(row_scales, [tensor.values], rows, label)
    codes = RowWise(encode, tensor.values, columns, label, [scales], dtype=torch.int8)
    return QuantizedTensor(
        tensor.shape,
        "int8_per_row",
        PlainTensor(tensor.shape, INT8, codes),
        {SCALE: PlainTensor((rows, 1), FP32, scales)},
        {"format": TAG_FORMATS[INT8]},
        partial(times_scales, tile=(1, columns)),
    )


FORMATS = (
    Format("fp8_e4m3fn_scaled", partial(_fp8, E4M3), needs="any ComfyUI from 0.3.64"),
    Format("fp8_e5m2_scaled", partial(_fp8, E5M2)),
    Format("int8_per_row", _int8_per_row),
)
