"""Rounding a sum to a stored type, and finding its peak."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import carray, types
from numpy import float32, int32

from ...engine import Step, Workspace
from ...engine.bits import Floats
from ...steps.casts import FLUSHED, Count, Round
from ...steps.scales import Peak
from ..terms import DTYPES, Sum
from .compiler import FLOATS, float_of, inlined, kernel, pointer
from .floats import BF16, E4M3, E5M2, FP16, as_bf16, encoded, magnitude
from .sums import TABLE, TILE, Fused, Given, Table, sum_into


@inlined
def _store(tile: Floats, address: int, start: int, kind: int, stored: Any) -> tuple[int32, int32]:
    codes = carray(pointer(address), start + len(tile), stored)[start:]
    peak, flushed = int32(0), int32(0)
    for i in range(len(tile)):
        size = magnitude(tile[i])
        peak = max(peak, size)
        if kind == BF16:
            codes[i] = as_bf16(tile[i])
        else:
            width, mantissa = 16 if kind == FP16 else 8, 10 if kind == FP16 else 3 if kind == E4M3 else 2
            codes[i] = encoded(tile[i], width, mantissa)
            half_of_least = 128 - (1 << width - mantissa - 2) - mantissa << 23
            flushed = int32(flushed + ((size > 0) & (size <= int32(half_of_least))))
    return peak, flushed


@kernel(FLOATS, types.int64, types.int64, types.int64)
def store(tile: Floats, address: int, start: int, kind: int) -> tuple[int32, int32]:
    """Round a tile into memory. Returns the bits of the largest magnitude, and how many values became zero."""
    if kind == BF16:
        found = _store(tile, address, start, BF16, np.int16)
    elif kind == FP16:
        found = _store(tile, address, start, FP16, np.int16)
    elif kind == E4M3:
        found = _store(tile, address, start, E4M3, np.int8)
    else:
        found = _store(tile, address, start, E5M2, np.int8)
    return found[0], found[1]


@kernel(TABLE, types.int64, types.int64, types.int64, types.float32, types.float32)
def _round(table: Table, count: int, address: int, kind: int, scale: float32, limit: float32) -> tuple[float, int]:
    """Round a sum into memory. With a scale above zero, the values are divided by it and clamped first."""
    buffer, peak, flushed = np.empty(TILE, float32), int32(0), 0
    for start in range(0, count, TILE):
        tile = buffer[: count - start]
        sum_into(table, start, tile)
        if scale > 0:
            for i in range(len(tile)):
                tile[i] = min(max(tile[i] / scale, -limit), limit)
        largest, zeros = store(tile, address, start, kind)
        peak, flushed = max(peak, largest), flushed + zeros
    return float_of(peak), flushed


@kernel(TABLE, types.int64)
def _peak(table: Table, count: int) -> Any:
    buffer, peak = np.empty(TILE, float32), int32(0)
    for start in range(0, count, TILE):
        tile = buffer[: count - start]
        sum_into(table, start, tile)
        for i in range(len(tile)):
            peak = max(peak, magnitude(tile[i]))
    return float_of(peak)


class FusedRound(Fused):
    """The fused twin of both `Round` and `NearestFloats`."""

    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        scale, limit = 0 if isinstance(self.plain, Round) else given.whole[0].item(), torch.finfo(self.dtype).max
        peak, flushed = _round(given.tables[0], given.counts[0], out.data_ptr(), DTYPES.index(self.dtype), scale, limit)
        if not peak <= limit:
            return False
        if flushed:
            work.add(Count(self.origin, FLUSHED), flushed)
        return True


class FusedPeak(Fused):
    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        peak = _peak(given.tables[0], given.counts[0])
        if peak > out.item():
            out.fill_(peak)
        return math.isfinite(peak)


def fused(plain: Step, operands: Sequence[Sum]) -> Step:
    return (FusedPeak if isinstance(plain, Peak) else FusedRound)(plain, operands)
