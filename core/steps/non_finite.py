"""Putting zeros in place of the NaN and inf of a damaged tensor."""

import math
from collections import Counter
from collections.abc import Sequence

import torch

from ..basics.report import Report
from ..basics.wording import counted, some
from ..engine import Entry, Figure, Step, Workspace
from ..engine.bits import as_integers, peak

_RUINOUS = 0.01  # of a tensor's values


class WithoutNonFinite(Step):
    """It works on stored values of any float type, and keeps the bits of all the others."""

    is_arithmetic = False
    replaces_non_finite = True

    def __init__(self, stored: Step, key: str, label: str) -> None:
        super().__init__(stored.numel, stored.dtype, stored.origin, [stored])
        self._key, self._figure = key, _Replaced(label)

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        as_integers(out).copy_(as_integers(given[0]))
        is_damaged = None if math.isfinite(peak(out)) else ~out.double().isfinite()
        if is_damaged is not None:
            as_integers(out).masked_fill_(is_damaged, 0)
        work.add(self._figure, self._key, 0 if is_damaged is None else int(is_damaged.sum()), self.numel)


class _Replaced(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        counts: Counter[str] = Counter()
        for key, count, _ in entries:
            counts[key] += count
        damaged = sorted(+counts)
        where = f", in {some(damaged)}" if damaged else ""
        report.add(self.origin, f"{counted(counts.total(), 'value')} of NaN or inf became 0{where}")
        if ruined := sorted({key for key, _, size in entries if counts[key] > _RUINOUS * size}):
            report.warn(f"Over {_RUINOUS:.0%} of {some(ruined)} was NaN or inf, so pictures may still be spoilt.")
