"""Rounding each value to either of its two neighbours on a grid: at random, or so that a small edit is kept."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from ...engine import Span, Step, Workspace
from ...engine.bits import Floats
from ..casts import finite_peak
from .edits import KeptEdit, Tally, edit_of, flipped, near_ties, nearest_keeps
from .grids import Grid, Section

ROUNDINGS = ("auto", "nearest", "stochastic")
_NO_SCALE = np.ones((1, 1), np.float32)
_CLOSE_ENOUGH = 0.01  # the share of an edit that may be lost or gained before near ties are flipped


@dataclass(frozen=True)
class Rounding:
    mode: str
    key: str  # seeds the random numbers
    label: str  # the node, for messages


class CodesByUnit(Step):
    """The values of a `unit` have a say in each other's codes, so it always rounds whole ones."""

    def __init__(
        self,
        matrices: Sequence[Step],
        grid: Grid,
        rounding: Rounding,
        scales: Step | None,
        dtype: torch.dtype,
        whole_inputs: Sequence[Step] = (),
    ) -> None:
        inputs = [*matrices, scales] if scales else matrices
        super().__init__(matrices[0].numel, dtype, rounding.label, inputs, whole_inputs)
        self.is_scaled = scales is not None
        self.run = self.numel * grid.scales_per_run // scales.numel if scales else 1
        self.grid, self.rounding = grid, rounding

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        first, last = start - start % self.unit, min(stop + -stop % self.unit, self.numel)
        spans = [(step, first, last) for step in self.inputs]
        if self.is_scaled:
            width = self.grid.scales_per_run
            spans[-1] = (self.inputs[-1], first // self.run * width, -(-last // self.run) * width)
        return spans

    def scales(self, given: torch.Tensor, start: int, count: int) -> Floats:
        """A row of scales for each run of a section, or for each value if the section cuts through runs.

        `start` counts values from the first run that is given.
        """
        if not self.is_scaled:
            return _NO_SCALE
        rows: Floats = given.numpy().reshape(-1, self.grid.scales_per_run)
        rows = rows[start // self.run : (start + count - 1) // self.run + 1]
        if len(rows) == 1 or len(rows) * self.run == count:
            return rows
        return np.repeat(rows, self.run, 0)[start % self.run :][:count]


class NeighbourCodes(CodesByUnit):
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
        super().__init__([values, unedited] if unedited else [values], grid, rounding, scales, dtype)
        self.is_edit, self.unit = unedited is not None, grid.section_size

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        finite_peak(given[0], self.inputs[0].origin, work)
        first, codes = start - start % self.unit, work.scratch(len(given[0]))
        for offset in range(0, len(codes), self.unit):
            part = slice(offset, offset + self.unit)
            values = given[0].numpy()[part]
            unedited = given[1].numpy()[part] if self.is_edit else None
            scales = self.scales(given[-1], first % self.run + offset, len(values))
            section = self.grid.section(values.reshape(len(scales), -1), unedited, scales)
            codes.numpy()[part] = section.codes(self._numbers(section, first + offset, work))
        out.copy_(codes[start - first :][: len(out)])

    def generator(self, start: int, checksum: int) -> np.random.PCG64:
        """For one section. Each of its numbers dithers four values."""
        return np.random.PCG64([self._seed, start, checksum])

    @cached_property
    def _seed(self) -> int:
        return zlib.crc32(ascii((self.rounding.key, self.grid.seed)).encode())

    def must_flip(self, tally: Tally) -> bool:
        return self.rounding.mode != "nearest" and tally.is_valid and abs(tally.excess) > _CLOSE_ENOUGH * tally.size

    def record(self, tally: Tally, work: Workspace) -> None:
        if tally.is_valid:
            kept_edit = KeptEdit(self.rounding.label, self.rounding.mode)
            work.add(kept_edit, tally.size + tally.excess, tally.size, tally.noise, tally.signal)

    def _numbers(self, section: Section, start: int, work: Workspace) -> Floats:
        """The number of the grid point that each value goes to."""
        if section.unedited is not None:
            return self._keeping_the_edit(section, section.unedited, start, work)
        if self.rounding.mode != "stochastic":
            return np.rint(section.places)
        below = np.floor(section.places)
        numbers: Floats = below + (section.places - below + self._dither(section.values, start) > 0.5)
        return numbers

    def _keeping_the_edit(self, section: Section, unedited: Floats, start: int, work: Workspace) -> Floats:
        mode = self.rounding.mode
        edit, is_edited = edit_of(section)
        below, numbers = np.floor(section.places), np.rint(section.places)
        margins = section.places - below - 0.5  # from the tie: above 0, a value goes up
        if mode == "stochastic" or (mode == "auto" and not nearest_keeps(section, numbers, margins, edit, is_edited)):
            dither = self._dither(unedited, start)
            margins += dither if mode == "stochastic" else dither * is_edited
            numbers = below + (margins > 0)

        tally = Tally.of(section.values, edit, section.errors(numbers))
        if self.must_flip(tally):
            near = near_ties(margins)
            numbers[near] = flipped(section.at(near), numbers[near], margins[near], tally)
        self.record(tally, work)
        return numbers

    def _dither(self, source: Floats, start: int) -> Floats:
        """Uniform between -0.5 and 0.5, and seeded by the source's bits."""
        generator = self.generator(start, int(source.view(np.uint32).sum(dtype=np.uint32)))
        numbers = generator.random_raw(len(source) // 4 + 1).view(np.int16)[: len(source)]
        return (numbers.astype(np.float32) + 0.5) / 2**16
