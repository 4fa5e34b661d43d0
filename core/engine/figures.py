"""What only the data shows. Steps add numbers to a figure, and the sink's report gives the totals."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ..basics.report import Report


@dataclass(frozen=True)
class Figure(ABC):
    """Equal figures share their totals."""

    origin: str

    @abstractmethod
    def describe(self, report: Report, totals: tuple[float, ...]) -> None: ...


def add_up(entries: Iterable[tuple[Figure, tuple[float, ...]]]) -> dict[Figure, tuple[float, ...]]:
    """Exact sums, so that it does not matter which worker came first."""
    rows = defaultdict(list)
    for figure, numbers in entries:
        rows[figure].append(numbers)
    return {figure: tuple(map(math.fsum, zip(*rows[figure], strict=True))) for figure in sorted(rows, key=repr)}
