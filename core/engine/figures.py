"""The one way for a number to leave a run: a step adds it to a figure, and `run_steps` returns them all."""

import math
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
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


Found = tuple[Collection[str], Figure, Entry]  # with the keys of the outputs that it bears on


class Findings:
    def __init__(self, found: Iterable[Found]) -> None:
        self._found = list(found)
        self.notices: list[Figure] = []  # about the whole run
        self.entries: dict[Figure, list[Entry]] = defaultdict(list)
        for _, figure, entry in self._found:
            self.entries[figure].append(entry)

    def of(self, outputs: Container[str]) -> "Findings":
        """What was found on the way to these outputs."""
        part = Findings(it for it in self._found if any(key in outputs for key in it[0]))
        part.notices = self.notices
        return part

    @property
    def report(self) -> Report:
        report = Report()
        for figure in sorted([*self.entries, *self.notices], key=repr):
            figure.describe(report, self.entries.get(figure, []))
        return report


def totals(entries: Sequence[Entry]) -> tuple[float, ...]:
    """Sum each column of the entries exactly, so that the order of the workers does not matter."""
    return tuple(map(math.fsum, zip(*entries, strict=True)))
