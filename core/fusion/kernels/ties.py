"""The passes of TIES: finding the threshold, trimming, and the vote."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from numpy import float32, int32
from numpy.typing import NDArray

from ...engine import Step, Workspace
from ...engine.bits import Floats
from ...steps.trimming import LowerCounts, TiesEnd, Trimmed, UpperCounts
from ..terms import Sum
from .compiler import FLOATS, INTEGERS, kernel
from .floats import magnitude
from .sums import TABLE, TILE, Fused, Given, Table, sum_into

_FIRST_NON_FINITE = 0x7F80  # as an upper half
_UNTRIMMED = np.array([-1, -1, 0], np.int64)


@kernel(TABLE, types.int64, INTEGERS)
def _count_upper(table: Table, count: int, counts: NDArray[np.int64]) -> None:
    buffer = np.empty(TILE, float32)
    for start in range(0, count, TILE):
        tile = buffer[: count - start]
        sum_into(table, start, tile)
        for i in range(len(tile)):
            counts[magnitude(tile[i]) >> 16 & 0x7FFF] += 1


@kernel(TABLE, types.int64, types.int32, INTEGERS)
def _count_lower(table: Table, count: int, upper: int32, counts: NDArray[np.int64]) -> None:
    buffer, matches = np.empty(TILE, float32), np.zeros(TILE, np.uint8)
    for start in range(0, count, TILE):
        tile = buffer[: count - start]
        sum_into(table, start, tile)
        for i in range(len(tile)):
            matches[i] = int32(magnitude(tile[i]) >> 16) == upper
        eights = matches.view(np.int64)
        for eight in range(len(eights)):
            if eights[eight]:
                for i in range(8 * eight, min(8 * eight + 8, len(tile))):
                    counts[magnitude(tile[i]) & 0xFFFF] += matches[i]


@kernel(TABLE, types.int64, types.int32)
def _count_ties(table: Table, count: int, threshold: int32) -> int32:
    buffer, ties = np.empty(TILE, float32), int32(0)
    for start in range(0, count, TILE):
        tile = buffer[: count - start]
        sum_into(table, start, tile)
        for i in range(len(tile)):
            ties = int32(ties + (magnitude(tile[i]) == threshold))
    return ties


@kernel(TABLE, types.int64, INTEGERS, FLOATS)
def _trimmed_into(table: Table, start: int, trimming: NDArray[np.int64], tile: Floats) -> None:
    """`trimming` has the largest magnitude to drop before the ties end, the same after that, and where they end."""
    sum_into(table, start, tile)
    before, after, end = int32(trimming[0]), int32(trimming[1]), int32(min(max(trimming[2] - start, 0), TILE))
    for i in range(len(tile)):
        tile[i] = tile[i] if magnitude(tile[i]) > (before if int32(i) < end else after) else float32(0)


@kernel(TABLE, INTEGERS, FLOATS)
def _trim(table: Table, trimming: NDArray[np.int64], out: Floats) -> None:
    for start in range(0, len(out), TILE):
        _trimmed_into(table, start, trimming, out[start : start + TILE])


@kernel(TABLE, INTEGERS, types.int64[:, ::1], FLOATS, types.boolean, FLOATS)
def _vote(
    rows: Table, bounds: NDArray[np.int64], trimmings: NDArray[np.int64], weights: Floats, average: bool, out: Floats
) -> None:
    """TIES's vote on the sign of each value. The table of each delta lies between two of the `bounds`."""
    deltas, sums, divisors = np.empty((len(weights), TILE), float32), np.empty(TILE, float32), np.empty(TILE, float32)
    for start in range(0, len(out), TILE):
        total = out[start : start + TILE]
        for i in range(len(total)):
            total[i] = sums[i] = divisors[i] = 0
        for model, weight in enumerate(weights):
            delta = deltas[model, : len(total)]
            _trimmed_into(rows[bounds[model] : bounds[model + 1]], start, trimmings[model], delta)
            for i in range(len(total)):
                delta[i] *= weight
                sums[i] += delta[i]
        for model, weight in enumerate(weights):
            delta = deltas[model]
            for i in range(len(total)):
                agrees = float32(1) if (delta[i] if sums[i] >= 0 else -delta[i]) > 0 else float32(0)
                total[i] += delta[i] * agrees
                divisors[i] += agrees * weight
        if average:
            for i in range(len(total)):
                total[i] /= divisors[i] if divisors[i] != 0 else float32(1)


class _UpperCounts(Fused):
    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        _count_upper(given.tables[0], given.counts[0], out.numpy())
        return not out.numpy()[_FIRST_NON_FINITE:].any()


class _LowerCounts(Fused):
    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        _count_lower(given.tables[0], given.counts[0], int(given.whole[0][0]), out.numpy())
        return True


class _TiesEnd(Fused):
    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        (threshold, places), found = given.whole[0].tolist(), out.numpy()
        if found[0] < places and threshold:
            ties = _count_ties(given.tables[0], given.counts[0], threshold)
            if found[0] + ties >= places:  # the last place goes in this range
                return False
            found[0] += ties
        return True


class _Trimmed(Fused):
    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        _trim(given.tables[0], _trimming(given.whole[0], given.whole[1], start), out.numpy())
        return True


def _trimming(threshold: torch.Tensor, ties_end: torch.Tensor, start: int) -> NDArray[np.int64]:
    bits = threshold.tolist()[0]
    return np.array([max(bits - 1, 0), bits, ties_end.tolist()[1] - start], np.int64)


class _Vote(Fused):
    """It trims the deltas itself, so that they are never written out."""

    plain: Any

    def __init__(self, plain: Step, operands: Sequence[Sum], whole: Sequence[Step] = ()) -> None:
        self._trims = [it if isinstance(it, _Trimmed) else None for it in plain.inputs]
        operands = [trim.operands[0] if trim else it for trim, it in zip(self._trims, operands, strict=True)]
        super().__init__(plain, operands, [step for it in self._trims if it for step in it.plain.whole_inputs])

    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        settings, bounds = self.plain.function.keywords, np.cumsum([0, *map(len, given.tables)], dtype=np.int64)
        weights, whole = np.array(settings["weights"], float32), iter(given.whole)
        trimmings = np.stack([_trimming(next(whole), next(whole), start) if it else _UNTRIMMED for it in self._trims])
        _vote(np.concatenate(given.tables), bounds, trimmings, weights, settings["average"], out.numpy())
        return True


_TWINS: dict[type[Step], type[Fused]] = {
    UpperCounts: _UpperCounts,
    LowerCounts: _LowerCounts,
    TiesEnd: _TiesEnd,
    Trimmed: _Trimmed,
}


def fused(plain: Step, operands: Sequence[Sum]) -> Step:
    return _TWINS.get(type(plain), _Vote)(plain, operands)
