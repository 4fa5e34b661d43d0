"""A sum, a tile at a time. Every other kernel starts from it, so that no chunk of fp32 is made in between."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray, from_dtype, types
from numpy import float32
from numpy.typing import NDArray

from ...engine import Span, Step, Workspace
from ...engine.bits import Floats
from ...steps.rounding.edits import LANES
from ..terms import DTYPES, Sum
from .compiler import FLOATS, float_of, inlined, kernel, pointer
from .floats import BF16, E4M3, E5M2, FP16, FP32, decoded

TILE = 4 * LANES  # values; a few tiles stay in the fastest cache
_ROW = np.dtype([("address", np.int64), ("kind", np.int64), ("scale", np.float64), ("weight", np.float64)])
TABLE = from_dtype(_ROW)[::1]
Table = NDArray[Any]  # a row for each term


@inlined
def _add(tile: Floats, row: Any, start: int, kind: int, stored: Any, is_first: bool) -> None:
    codes = carray(pointer(row.address), start + len(tile), stored)[start:]
    scale, weight = float32(row.scale), float32(row.weight)
    for i in range(len(tile)):
        if kind == FP32:
            value = float_of(codes[i])
        elif kind == BF16:
            value = float_of(codes[i] << 16)
        elif kind == FP16:
            value = decoded(codes[i], 16, 10, 0x7C00)
        else:
            value = decoded(codes[i], 8, 3, 0x7F) if kind == E4M3 else decoded(codes[i], 8, 2, 0x7C)
        product = value * scale * weight
        tile[i] = product if is_first else tile[i] + product


@inlined
def _add_any(tile: Floats, row: Any, start: int, is_first: bool) -> None:
    if row.kind == FP32:
        _add(tile, row, start, FP32, np.int32, is_first)
    elif row.kind == BF16:
        _add(tile, row, start, BF16, np.int16, is_first)
    elif row.kind == FP16:
        _add(tile, row, start, FP16, np.int16, is_first)
    elif row.kind == E4M3:
        _add(tile, row, start, E4M3, np.int8, is_first)
    else:
        _add(tile, row, start, E5M2, np.int8, is_first)


@kernel(TABLE, types.int64, FLOATS)
def sum_into(table: Table, start: int, tile: Floats) -> None:
    _add_any(tile, table[0], start, True)
    for term in range(1, len(table)):
        _add_any(tile, table[term], start, False)


@kernel(TABLE, types.int64, FLOATS)
def sum_all(table: Table, start: int, out: Floats) -> None:
    for at in range(0, len(out), TILE):
        sum_into(table, start + at, out[at : at + TILE])


class Given(NamedTuple):
    tables: list[Table]  # for each input of the plain step
    counts: list[int]  # of the values in each
    whole: list[torch.Tensor]


class Fused(Step):
    """A plain step, and the sums that it reads, in one loop."""

    temporaries = 0

    def __init__(self, plain: Step, operands: Sequence[Sum], whole: Sequence[Step] = ()) -> None:
        self._terms = [term for operand in operands for term in operand.terms]
        scales = [term.scale for term in self._terms if term.scale]
        inputs = [term.stored for term in self._terms]
        super().__init__(plain.numel, plain.dtype, plain.origin, inputs, [*scales, *plain.whole_inputs, *whole])
        self.plain, self.operands = plain, operands
        self.is_summary, self.stops_non_finite = plain.is_summary, plain.stops_non_finite
        self.join = plain.join
        self.hides_non_finite = plain.hides_non_finite

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        spans = zip(self.operands, self._ranges(start, stop), strict=True)
        return [(term.stored, low, high) for operand, (low, high) in spans for term in operand.terms]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        chunks, whole = iter(given), iter(given[len(self._terms) :])
        tables, counts = [], []
        for operand in self.operands:
            rows = []
            for term in operand.terms:
                chunk, scale = next(chunks), next(whole).item() if term.scale else 1
                rows.append((chunk.data_ptr(), DTYPES.index(chunk.dtype), scale, term.weight))
            tables.append(np.array(rows, _ROW))
            counts.append(chunk.numel())
        rest = list(whole)
        if not self.run(out, start, Given(tables, counts, rest), work):
            sums = [summed(table, 0, count, work) for table, count in zip(tables, counts, strict=True)]
            self.plain.fill(out, start, [*sums, *rest], work)

    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        """Fill the range with the kernel, or return False to leave it to the plain step."""
        raise NotImplementedError

    def _ranges(self, start: int, stop: int) -> list[tuple[int, int]]:
        return [(start, stop)] * len(self.operands)


def summed(table: Table, start: int, count: int, work: Workspace) -> torch.Tensor:
    values = work.scratch(count)
    sum_all(table, start, values.numpy())
    return values


class FusedSum(Fused):
    def __init__(self, plain: Step, operands: Sequence[Sum]) -> None:
        super().__init__(plain, operands)
        self.hides_non_finite = False

    def run(self, out: torch.Tensor, start: int, given: Given, work: Workspace) -> bool:
        sum_all(given.tables[0], 0, out.numpy())
        return True


fused = FusedSum
