"""Choosing between a value's two neighbours on a grid, so that small edits are kept.

The weights of an 8-bit or 4-bit model lie on a grid. After a small edit each is still nearest to where it was, so
rounding to nearest takes the edit back. docs/methods.md gives the method.
"""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..basics.report import Report
from ..engine import CHUNK, Entry, Figure, Workspace, totals
from .grids import Floats

ROUNDINGS = ("auto", "nearest", "stochastic")
SECTION = CHUNK // 4  # values that are rounded together, whatever range is asked for
_FP32_NOISE = 1e-6  # a change below this share of a value is no edit
_NEAR_A_TIE = 0.1  # of the spacing, to either side
_UNEVENNESS = 0.04  # how much of an edit `auto` lets nearest lose
_SEARCHED_UNEVENNESS = 0.8  # a search for scales thins the ties out by itself, which loses nothing
_CLOSE_ENOUGH = 0.01
_NEAR_MISS = 0.05  # of the spacing
_ACCEPTABLE = (0.95, 1.05)


@dataclass(frozen=True)
class Rounding:
    mode: str
    key: str  # seeds the random numbers
    label: str  # the node, for messages


@dataclass(frozen=True)
class Section:
    """Values, and their places on a grid of whole numbers. A number stands for `offsets` plus it times `steps`."""

    start: int
    values: Floats
    unedited: Floats | None
    places: Floats
    steps: Floats
    offsets: Floats | None = None
    is_searched: bool = False  # the grid was fitted to these values


@dataclass(frozen=True)
class Chooser:
    rounding: Rounding
    grid: object  # for the seed, so that a later rounding gets other random numbers

    def numbers(self, section: Section, work: Workspace) -> Floats:
        """A whole number for each place."""
        if section.unedited is not None:
            return self._keeping_the_edit(section, section.unedited, work)
        if self.rounding.mode != "stochastic":
            return np.rint(section.places)
        below = np.floor(section.places)
        chosen: Floats = below + (section.places - below + self._dither(section.values, section.start) > 0.5)
        return chosen

    def _keeping_the_edit(self, section: Section, unedited: Floats, work: Workspace) -> Floats:
        values, places, steps, mode = section.values, section.places, section.steps, self.rounding.mode
        edit = values - unedited
        is_edited = np.abs(edit) > np.abs(values) * np.float32(_FP32_NOISE)
        edit *= is_edited
        below, chosen = np.floor(places), np.rint(places)
        fractions = places - below
        leanings = fractions - 0.5  # above 0, a value goes up
        targets = values if section.offsets is None else values - section.offsets

        def nearest_will_do() -> bool:
            if section.is_searched:
                return _is_even(leanings, is_edited, _SEARCHED_UNEVENNESS) and _arrives(chosen * steps - targets, edit)
            return _is_even(leanings, is_edited, _UNEVENNESS)

        if mode == "stochastic" or (mode == "auto" and not nearest_will_do()):
            dither = self._dither(unedited, section.start)
            leanings += dither if mode == "stochastic" else dither * is_edited
            chosen = below + (leanings > 0)

        errors, size = chosen * steps - targets, _inner(edit, edit)
        excess = _inner(errors, edit)  # 0 if the edit arrives at exactly its strength
        if mode != "nearest" and abs(excess) > _CLOSE_ENOUGH * size:
            moves = (1 - 2 * (chosen - below)) * (fractions > 0)  # to the other neighbour
            turned = _turns(leanings, moves * steps, edit, excess)
            chosen[turned] += moves[turned]
            errors[turned] += moves[turned] * steps[turned]
            excess = _inner(errors, edit)
        if size:
            figure = KeptEdit(self.rounding.label, mode)
            work.add(figure, size + excess, size, _inner(errors, errors), _inner(values, values))
        return chosen

    def _dither(self, source: Floats, start: int) -> Floats:
        """Uniform between -0.5 and 0.5."""
        name = zlib.crc32(ascii((self.rounding.key, self.grid)).encode())
        seed = [name, start, int(source.view(np.uint32).sum(dtype=np.uint32))]
        numbers = np.random.PCG64(seed).random_raw(len(source) // 4 + 1).view(np.int16)[: len(source)]
        return (numbers.astype(np.float32) + 0.5) / 2**16


def _inner(one: Floats, other: Floats) -> float:
    return float((one * other).sum())


def _is_even(leanings: Floats, is_edited: NDArray[np.bool_], unevenness: float) -> bool:
    """Nearest keeps an edit if as many values lie near a tie as anywhere else: only those move."""
    expected = 2 * _NEAR_A_TIE * np.count_nonzero(is_edited)
    found = np.count_nonzero((np.abs(leanings) < _NEAR_A_TIE) & is_edited)
    by_chance = min(3 * math.sqrt(expected), 0.9 * expected)
    return bool(abs(found - expected) <= max(unevenness * expected, by_chance))


def _arrives(errors: Floats, edit: Floats) -> bool:
    """Whether the errors take no more of the edit back than chance would."""
    terms = (errors * edit).astype(np.float64)
    return bool(-terms.sum() <= _UNEVENNESS * _inner(edit, edit) + 3 * math.sqrt(np.square(terms).sum()))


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
