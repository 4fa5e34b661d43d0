"""Keeping the largest entries, by a radix select: floats sort as their bits do, so two histograms suffice."""

from collections.abc import Sequence

import numpy as np
import torch

from ..engine import Step, Workspace
from ..engine.bits import as_array
from .casts import finite_peak

BINS = 1 << 16


def largest(values: Step, count: int, origin: str) -> Step:
    """Keep the `count` entries of the largest magnitude, and zero the rest. Among equals, the earliest stay."""
    upper = _Bin(UpperCounts(values, origin), count)
    threshold = _Bin(LowerCounts(values, upper), count, upper)
    return Trimmed(values, threshold, TiesEnd(values, threshold))


class UpperCounts(Step):
    """A histogram of the magnitudes by their top 16 bits: the first pass."""

    is_summary = stops_non_finite = True
    temporaries = 3

    def __init__(self, values: Step, origin: str) -> None:
        super().__init__(BINS // 2, torch.int64, origin, [values])
        self.join = torch.Tensor.add_

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        finite_peak(given[0], self.origin, work)
        halves = torch.bitwise_right_shift(given[0].view(torch.int32), 16, out=work.scratch(len(given[0]), torch.int32))
        counts = torch.bincount(halves.bitwise_and_(0x7FFF))
        out[: len(counts)] += counts


class LowerCounts(Step):
    """A histogram of the low 16 bits of the magnitudes that share the threshold's top 16: the second pass."""

    is_summary = True

    def __init__(self, values: Step, upper: Step) -> None:
        super().__init__(BINS, torch.int64, upper.origin, [values], [upper])
        self.join = torch.Tensor.add_

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        bits = as_array(given[0])
        halves = np.bitwise_and(bits, 0x7FFF0000, out=as_array(work.scratch(len(bits))))
        np.add.at(out.numpy(), bits[np.flatnonzero(halves == int(given[1][0]) << 16)] & 0xFFFF, 1)


class _Bin(Step):
    """The threshold's bits so far, and how many of the entries that share them stay."""

    is_whole = True

    def __init__(self, counts: Step, count: int, earlier: Step | None = None) -> None:
        super().__init__(2, torch.int64, counts.origin, whole_inputs=[counts, earlier] if earlier else [counts])
        self._count = count

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        counts, (upper, places) = given[0].numpy(), given[1].tolist() if given[1:] else (0, self._count)
        from_the_top = counts[::-1].cumsum()
        passed = int(from_the_top.searchsorted(places))
        found = len(counts) - 1 - passed
        out.numpy()[:] = upper << 16 | found, places - (from_the_top[passed] - counts[found])


class TiesEnd(Step):
    """How many entries at the threshold have a place, and the position after the last of them."""

    is_summary = True

    def __init__(self, values: Step, threshold: Step) -> None:
        super().__init__(2, torch.int64, threshold.origin, [values], [threshold])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        (bits, places), placed = given[1].tolist(), int(out[0])
        if placed < places and bits:
            magnitudes = np.bitwise_and(as_array(given[0]), 0x7FFFFFFF, out=as_array(work.scratch(len(given[0]))))
            if len(ties := np.flatnonzero(magnitudes == bits)[: places - placed]):
                out.numpy()[:] = placed + len(ties), start + ties[-1] + 1


class Trimmed(Step):
    """The values, with zeros for those below the threshold and for the ties that have no place."""

    def __init__(self, values: Step, threshold: Step, ties_end: Step) -> None:
        super().__init__(values.numel, torch.float32, threshold.origin, [values], [threshold, ties_end])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        values, threshold, ties_end = given
        end = max(0, int(ties_end[1]) - start)
        for part, bits in ((slice(end), int(threshold[0]) - 1), (slice(end, None), int(threshold[0]))):
            torch.hardshrink(values[part], float(np.int32(max(bits, 0)).view(np.float32)), out=out[part])
