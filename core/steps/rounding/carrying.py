"""Rounding each row so that its errors cancel on the inputs that a profile saw. docs/methods.md has the method."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray

from ...basics.report import Report
from ...engine import Entry, Figure, Step, Workspace, totals
from ...engine.bits import Floats
from ..casts import finite_peak
from ..functions import Whole
from .grids import Grid, Section
from .neighbours import CodesByUnit, Rounding

_FEW_COLUMNS = 256
_JUDGED_ROWS = slice(None, None, 16)  # for the report


@dataclass(frozen=True)
class Correlations:
    """A layer's inputs X, where X'X is close to diag(diagonal) + directions' directions."""

    diagonal: Step
    directions: Step  # a row for each
    held_out: Step  # rows like those of X that had no say in the others
    is_transposed: bool = False  # the weight has a row for each input, as GPT-2 stores it


class CarriedCodes(CodesByUnit):
    """A row's codes depend on that row alone. Sums are in fp64, so that their order decides no rounding."""

    temporaries = 12

    def __init__(
        self, values: Step, grid: Grid, scales: Step, rounding: Rounding, dtype: torch.dtype, inputs: Correlations
    ) -> None:
        width, rank = inputs.diagonal.numel, inputs.directions.numel // inputs.diagonal.numel
        given = [inputs.diagonal, inputs.directions]
        table = Whole(_table, given, width * (2 + 2 * rank), rounding.label, copies=2, dtype=torch.float64)
        super().__init__([values], grid, rounding, scales, dtype, [table, inputs.held_out])
        self._width, self._is_transposed = width, inputs.is_transposed
        self.unit = math.lcm(width, self.run) if scales.numel > 1 else width
        if inputs.is_transposed:
            self.unit, self.is_whole = self.numel, True

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        values, scales, table, held_out = given
        finite_peak(values, self.inputs[0].origin, work)
        first, flat = start - start % self.unit, values.numpy()
        runs = self.scales(scales, first % self.run, len(flat))
        section = self.grid.section(flat.reshape(len(runs), -1), flat, runs)  # as an edit, to get the steps' true size

        numbers = np.floor(section.places)
        gaps = section.steps * (section.places > numbers)  # a value that lies on the grid stays
        rows = self._rows(numbers)
        rows += _go_up(self._rows(section.errors(numbers)), self._rows(gaps), table.view(-1, self._width))

        self._judge(section, numbers, held_out.view(-1, self._width), work)
        out.copy_(torch.from_numpy(section.codes(numbers))[start - first :][: len(out)])

    def _rows(self, flat: Floats) -> Floats:
        """A view with a column for each input."""
        return flat.reshape(self._width, -1).T if self._is_transposed else flat.reshape(-1, self._width)

    def _judge(self, section: Section, numbers: Floats, held_out: torch.Tensor, work: Workspace) -> None:
        def sample(flat: Floats) -> Floats:
            return self._rows(flat)[_JUDGED_ROWS]

        rows = section.mapped(sample)
        matrices = (rows.errors(sample(numbers)), rows.errors(np.rint(rows.places)), rows.values)
        outputs = torch.from_numpy(np.stack(matrices)) @ held_out.T
        work.add(_HeldOutError(self.origin), self.rounding.key, *outputs.double().square().sum((1, 2)).tolist())


def _groups(width: int) -> list[slice]:
    """Ever smaller runs of columns, since the last ones have few others to make up for them."""
    starts = [0]
    while starts[-1] < width:
        left = width - starts[-1]
        starts.append(starts[-1] + math.ceil(left / (4 if left > _FEW_COLUMNS else 8)))
    return [slice(*it) for it in pairwise(starts)]


def _table(diagonal: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    """The order of the columns and its inverse, then in that order their part in each direction, and their gains.

    A gain is the error that a column should take on, for each unit of error that a direction has gathered.
    """
    order = diagonal.argsort(descending=True, stable=True)  # the quiet ones come last, where most is carried
    directions = directions.view(-1, len(order))[:, order].double()
    gains = directions / diagonal[order]
    later = torch.eye(len(directions), dtype=torch.float64, device="cpu")
    for group in reversed(_groups(len(order))):
        later += gains[:, group] @ directions[:, group].T
        gains[:, group] = -torch.linalg.solve(later, gains[:, group])
    return torch.cat([order[None], order.argsort()[None], directions, gains])


def _go_up(errors: Floats, gaps: Floats, table: torch.Tensor) -> NDArray[np.bool_]:
    """Which values take the next code. Each has one of `errors` if it does not, and one of `gaps` more if it does."""
    orders: NDArray[np.int64] = table[:2].long().numpy()
    order, places = orders[0, :], orders[1, :]
    directions, gains = table[2:].chunk(2)
    gathered = table.new_zeros(len(directions), len(errors))
    errors, gaps = (it.take(order, 1, mode="wrap") for it in (errors, gaps))  # the quickest mode
    goes_up = np.empty(errors.shape, np.bool_)
    for group in _groups(len(order)):
        error, gap = errors[:, group], gaps[:, group].copy()
        wanted = (gathered.T @ gains[:, group]).numpy().astype(np.float32) if group.start else 0
        goes_up[:, group] = choice = (wanted > error + gap * 0.5) != (gap < 0)
        gathered.addmm_(directions[:, group], torch.from_numpy((error + gap * choice).astype(np.float64)).T)
    goes_up &= gaps != 0
    return goes_up.take(places, 1, mode="wrap")


@dataclass(frozen=True)
class _HeldOutError(Figure):
    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        by_layer = defaultdict(list)
        for key, *squares in entries:
            by_layer[key].append(tuple(squares))
        layers = [it for it in map(totals, by_layer.values()) if 0 < it[2] < math.inf]
        if layers:
            carried, nearest = (fmean(math.sqrt(it[which] / it[2]) for it in layers) for which in (0, 1))
            report.add(
                self.origin,
                f"a layer's error is {carried:.2%} with the profile and {nearest:.2%} rounded to nearest, on inputs "
                "that Calibrate held out",
            )
        else:
            report.add(self.origin, "Calibrate saw too little to tell what the profile gains. Give it a larger latent")
