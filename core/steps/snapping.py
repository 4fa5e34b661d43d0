"""Rounding that keeps small edits.

The weights of an 8-bit or 4-bit model lie on a grid. After a small edit each is still nearest to where it was, so
rounding to nearest takes the edit back. docs/methods.md gives the method.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ..basics.report import Report
from ..engine import CHUNK, Entry, Figure, Span, Step, Workspace, totals
from .grids import Floats, Grid
from .rounding import Round, finite_peak

ROUNDINGS = ("auto", "nearest", "stochastic")
_SECTION = CHUNK // 4  # values that are rounded together, whatever range is asked for
_FP32_NOISE = 1e-6  # a change below this share of a value is no edit
_NEAR_A_TIE = 0.1  # of the spacing, to either side
_UNEVENNESS = 0.04  # how much of an edit `auto` lets nearest lose
_CLOSE_ENOUGH = 0.01
_NEAR_MISS = 0.05  # of the spacing
_ACCEPTABLE = (0.95, 1.05)


@dataclass(frozen=True)
class Rounding:
    mode: str
    key: str  # seeds the random numbers
    label: str  # the node, for messages


def rounded_to(dtype: torch.dtype, values: Step, unedited: Step | None, rounding: Rounding) -> Step:
    """`values` in a plain float type. `unedited` is what they were in a narrow model, if they were."""
    if dtype.itemsize <= 2 and (unedited is not None or rounding.mode == "stochastic"):
        values = Snap(values, unedited, Grid.of(dtype), rounding)
    return Round(values, dtype, rounding.label)


class Snap(Step):
    """Values over their scales, each moved to one of its two neighbours on a grid. Runs of values share a scale."""

    def __init__(
        self,
        values: Step,
        unedited: Step | None,
        grid: Grid,
        rounding: Rounding,
        scales: Step | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        inputs = [values] if unedited is None else [values, unedited]
        super().__init__(values.numel, dtype, rounding.label, inputs, [] if scales is None else [scales])
        self._grid, self._rounding = grid, rounding

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        return [(step, start - start % _SECTION, min(stop + -stop % _SECTION, self.numel)) for step in self.inputs]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        finite_peak(given[0], self.inputs[0].origin, work)
        first, codes = start - start % _SECTION, work.scratch(len(given[0]))
        for offset in range(0, len(codes), _SECTION):
            part = slice(offset, offset + _SECTION)
            values = given[0].numpy()[part]
            unedited = given[1].numpy()[part] if len(self.inputs) > 1 else None
            scales = self._scales(given[-1].numpy(), first + offset, len(values)) if self.whole_inputs else None
            codes.numpy()[part] = self._codes(values, unedited, scales, first + offset, work)
        out.copy_(codes[start - first :][: len(out)])

    def _scales(self, scales: Floats, start: int, count: int) -> Floats:
        """One for each value, or one for all."""
        run = self.numel // len(scales)
        own = scales[start // run : (start + count - 1) // run + 1]
        return own if len(own) == 1 else np.repeat(own, run)[start % run :][:count]

    def _codes(
        self, values: Floats, unedited: Floats | None, scales: Floats | None, start: int, work: Workspace
    ) -> Floats:
        quotients = values if scales is None else _divided(values, scales)
        quotients = quotients.clip(-self._grid.limit, self._grid.limit)
        spacing = self._grid.spacing(quotients)
        places = quotients / spacing  # the grid is now the whole numbers
        if unedited is not None:
            steps = spacing if scales is None else spacing * scales
            chosen = self._keeping_the_edit(values, unedited, places, steps, start, work)
        elif self._rounding.mode == "stochastic":
            below = np.floor(places)
            chosen = below + (places - below + self._dither(values, start) > 0.5)
        else:
            chosen = np.rint(places)
        codes: Floats = np.copysign(chosen * spacing, quotients)
        return codes

    def _keeping_the_edit(
        self, values: Floats, unedited: Floats, places: Floats, steps: Floats, start: int, work: Workspace
    ) -> Floats:
        """A whole number for each place. `steps` is what one more is worth in real values."""
        mode, edit = self._rounding.mode, values - unedited
        is_edited = np.abs(edit) > np.abs(values) * np.float32(_FP32_NOISE)
        edit *= is_edited
        below, chosen = np.floor(places), np.rint(places)
        fractions = places - below
        leanings = fractions - 0.5  # above 0, a value goes up
        if mode == "stochastic" or (mode == "auto" and not _is_even(leanings, is_edited)):
            dither = self._dither(unedited, start)
            leanings += dither if mode == "stochastic" else dither * is_edited
            chosen = below + (leanings > 0)

        errors, size = chosen * steps - values, _inner(edit, edit)
        excess = _inner(errors, edit)  # 0 if the edit arrives at exactly its strength
        if mode != "nearest" and abs(excess) > _CLOSE_ENOUGH * size:
            moves = (1 - 2 * (chosen - below)) * (fractions > 0)  # to the other neighbour
            turned = _turns(leanings, moves * steps, edit, excess)
            chosen[turned] += moves[turned]
            errors[turned] += moves[turned] * steps[turned]
            excess = _inner(errors, edit)
        if size:
            work.add(KeptEdit(self.origin, mode), size + excess, size, _inner(errors, errors), _inner(values, values))
        return chosen

    def _dither(self, source: Floats, start: int) -> Floats:
        """Uniform between -0.5 and 0.5. The grid and the source are in the seed, so a later rounding gets others."""
        name = zlib.crc32(ascii((self._rounding.key, astuple(self._grid))).encode())
        seed = [name, start, int(source.view(np.uint32).sum(dtype=np.uint32))]
        numbers = np.random.PCG64(seed).random_raw(len(source) // 4 + 1).view(np.int16)[: len(source)]
        return (numbers.astype(np.float32) + 0.5) / 2**16


def _divided(values: Floats, scales: Floats) -> Floats:
    """A block that is too small for any scale becomes zeros."""
    return values / scales if scales.all() else np.divide(values, scales, np.zeros_like(values), where=scales != 0)


def _inner(one: Floats, other: Floats) -> float:
    return float((one * other).sum())


def _is_even(leanings: Floats, is_edited: NDArray[np.bool_]) -> bool:
    """Nearest keeps an edit if as many values lie near a tie as anywhere else: only those move."""
    expected = 2 * _NEAR_A_TIE * np.count_nonzero(is_edited)
    found = np.count_nonzero((np.abs(leanings) < _NEAR_A_TIE) & is_edited)
    by_chance = min(3 * math.sqrt(expected), 0.9 * expected)
    return bool(abs(found - expected) <= max(_UNEVENNESS * expected, by_chance))


def _turns(leanings: Floats, changes: Floats, edit: Floats, excess: float) -> NDArray[np.intp]:
    """The closest calls that must go the other way for the edit to arrive at full strength."""
    helps = np.sign(changes) * np.sign(edit) == -math.copysign(1, excess)
    (candidates,) = np.nonzero(helps & (np.abs(leanings) < _NEAR_MISS))
    change, own_edit = changes[candidates].astype(np.float64), edit[candidates]
    order = np.argsort(np.abs(leanings[candidates] * change / own_edit))
    gains = np.abs(change * own_edit)[order]
    return candidates[order[: np.searchsorted(np.cumsum(gains) - gains / 2, abs(excess))]]


@dataclass(frozen=True)
class KeptEdit(Figure):
    mode: str

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        along, size, noise, signal = totals(entries)
        kept, noise_share = round(100 * along / size) / 100, math.sqrt(noise / signal) if signal else 0
        report.add(self.origin, f"{kept:.0%} of the edit is kept; rounding adds {noise_share:.2%} of noise")
        if not _ACCEPTABLE[0] <= kept <= _ACCEPTABLE[1]:
            remedy = "Set `rounding` to `auto`" if self.mode == "nearest" else "Choose a format with more bits"
            report.warn(f"{self.origin}: after rounding, the LoRA or merge has {kept:.0%} of its strength. {remedy}.")
