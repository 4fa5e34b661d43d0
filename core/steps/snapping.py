"""Rounding to the grid of a narrow type."""

from collections.abc import Sequence
from dataclasses import astuple

import numpy as np
import torch

from ..engine import Span, Step, Workspace
from .grids import Floats, Grid
from .neighbours import SECTION, Chooser, Rounding, Section
from .rounding import Round, finite_peak


def rounded_to(dtype: torch.dtype, values: Step, unedited: Step | None, rounding: Rounding) -> Step:
    """`values` in a plain float type. `unedited` is what they were in a narrow model, if they were."""
    if dtype.itemsize <= 2 and (unedited is not None or rounding.mode == "stochastic"):
        values = Snap(values, unedited, Grid.of(dtype), rounding)
    return Round(values, dtype, rounding.label)


class Snap(Step):
    """Values over their scales, each moved to one of its two neighbours on a grid. Runs of values share a scale."""

    temporaries = 4

    def __init__(
        self,
        values: Step,
        unedited: Step | None,
        grid: Grid,
        rounding: Rounding,
        scales: Step | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(values.numel, dtype, rounding.label, [it for it in (values, unedited, scales) if it])
        self.is_edit, self.is_scaled = unedited is not None, scales is not None
        self.run = values.numel // scales.numel if scales else 1
        self.grid, self.chooser = grid, Chooser(rounding, astuple(grid))

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        first, last = start - start % SECTION, min(stop + -stop % SECTION, self.numel)
        spans = [(step, first, last) for step in self.inputs[: 1 + self.is_edit]]
        return [*spans, (self.inputs[-1], first // self.run, -(-last // self.run))] if self.is_scaled else spans

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        finite_peak(given[0], self.inputs[0].origin, work)
        first, codes = start - start % SECTION, work.scratch(len(given[0]))
        for offset in range(0, len(codes), SECTION):
            part = slice(offset, offset + SECTION)
            values = given[0].numpy()[part]
            unedited = given[1].numpy()[part] if self.is_edit else None
            scales = self.scales(given[-1], first % self.run + offset, len(values))
            section, spacing = self.section(values, unedited, scales, first + offset)
            np.copysign(self.chooser.numbers(section, work) * spacing, section.places, out=codes.numpy()[part])
        out.copy_(codes[start - first :][: len(out)])

    def scales(self, given: torch.Tensor, start: int, count: int) -> Floats | None:
        """One for each value, or one for all. `start` counts from the run of the first that is given."""
        if not self.is_scaled:
            return None
        own = given.numpy()[start // self.run : (start + count - 1) // self.run + 1]
        return own if len(own) == 1 else np.repeat(own, self.run)[start % self.run :][:count]

    def section(
        self, values: Floats, unedited: Floats | None, scales: Floats | None, start: int
    ) -> tuple[Section, Floats]:
        """The values with their places, and the grid's spacing at each."""
        quotients = values if scales is None else divided(values, scales)
        quotients = quotients.clip(-self.grid.limit, self.grid.limit)
        spacing = self.grid.spacing(quotients)
        steps = spacing if scales is None or unedited is None else spacing * scales
        return Section(start, values, unedited, quotients / spacing, steps), spacing


def divided(values: Floats, scales: Floats) -> Floats:
    """A block that is too small for any scale becomes zeros."""
    return values / scales if scales.all() else np.divide(values, scales, np.zeros_like(values), where=scales != 0)
