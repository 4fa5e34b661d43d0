"""The one way for a number to leave a run: a step adds it to a figure, and `run_steps` returns them all."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..basics.report import Report

Entry = tuple[Any, ...]  # what one call of `Workspace.add` gave


@dataclass(frozen=True)
class Figure:
    """A statistic that steps gather during a run. Figures that compare equal share their entries."""

    origin: str

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        """Add the figure to the report. By default it adds nothing, and the sink reads the entries itself."""


class Findings:
    def __init__(self, added: Iterable[tuple[Figure, Entry]]) -> None:
        self.entries: dict[Figure, list[Entry]] = defaultdict(list)
        for figure, entry in added:
            self.entries[figure].append(entry)

    @property
    def report(self) -> Report:
        report = Report()
        for figure in sorted(self.entries, key=repr):
            figure.describe(report, self.entries[figure])
        return report


def totals(entries: Sequence[Entry]) -> tuple[float, ...]:
    """Sum each column of the entries exactly, so that the order of the workers does not matter."""
    return tuple(map(math.fsum, zip(*entries, strict=True)))
