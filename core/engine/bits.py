"""Integer views of a chunk, which are quick for every float type and work where torch lacks fp8 operations."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]  # always fp32

_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NAN_IS_MINUS_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = {
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    *_NAN_IS_MINUS_ZERO,
}


def as_integers(chunk: torch.Tensor) -> torch.Tensor:
    return chunk.view(_SIGNED[chunk.element_size()])


def as_array(chunk: torch.Tensor) -> NDArray[Any]:
    """View a chunk as a numpy array of signed integers. Chunks are reused, so the view is cached on the chunk."""
    kept: dict[str, NDArray[Any]] = vars(chunk)
    if "as_array" not in kept:
        kept["as_array"] = as_integers(chunk).numpy()
    return kept["as_array"]


def as_bytes(chunk: torch.Tensor) -> memoryview:
    """The memory of a flat, non-empty chunk."""
    return as_array(chunk).data.cast("B")


def peak(chunk: torch.Tensor) -> float:
    """The largest magnitude in a non-empty float chunk; NaN or inf if it holds one."""
    signed = as_array(chunk)
    sign = 1 << (8 * signed.itemsize - 1)
    if chunk.dtype in _NAN_IS_MINUS_ZERO and signed.min() == -sign:
        return math.nan
    # Floats of one sign sort as their bits do.
    bits = max(int(signed.max()), int(signed.view(f"u{signed.itemsize}").max()) & (sign - 1))
    if signed.itemsize <= 2:
        return _magnitudes(chunk.dtype)[bits]
    return float(np.array(bits, signed.dtype).view(f"f{signed.itemsize}"))


@cache
def _magnitudes(dtype: torch.dtype) -> list[float]:
    codes = torch.arange(1 << (8 * dtype.itemsize - 1), device="cpu").to(_SIGNED[dtype.itemsize])
    return codes.view(dtype).float().tolist()
