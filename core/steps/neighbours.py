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
LANES = 512
FP32_NOISE = 1e-6  # a change below this share of a value is no edit
NEAR_A_TIE = 0.1  # of the spacing, to either side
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

    def at(self, where: NDArray[np.intp]) -> "Section":
        unedited, offsets = (None if it is None else it[where] for it in (self.unedited, self.offsets))
        return Section(self.start, self.values[where], unedited, self.places[where], self.steps[where], offsets)

    def edit(self) -> tuple[Floats, NDArray[np.bool_]]:
        edit = self.values - (self.values if self.unedited is None else self.unedited)
        is_edited = np.abs(edit) > np.abs(self.values) * np.float32(FP32_NOISE)
        edit *= is_edited
        return edit, is_edited

    def errors(self, chosen: Floats) -> Floats:
        return chosen * self.steps - (self.values if self.offsets is None else self.values - self.offsets)


@dataclass
class Tally:
    """Inner products over a section."""

    size: float  # of the edit with itself
    excess: float  # of the errors with the edit: 0 if it arrives at exactly its strength
    noise: float  # of the errors with themselves
    signal: float  # of the values with themselves

    @property
    def is_of_use(self) -> bool:
        """Not if nothing was edited, or if a vast value, such as a mask's, overflowed its square."""
        return self.size > 0 and math.isfinite(self.size + self.excess + self.noise + self.signal)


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

    def random_numbers(self, start: int, count: int, checksum: int) -> NDArray[np.int16]:
        name = zlib.crc32(ascii((self.rounding.key, self.grid)).encode())
        return np.random.PCG64([name, start, checksum]).random_raw(count // 4 + 1).view(np.int16)[:count]

    def must_turn(self, tally: Tally) -> bool:
        return self.rounding.mode != "nearest" and tally.is_of_use and abs(tally.excess) > _CLOSE_ENOUGH * tally.size

    def record(self, tally: Tally, work: Workspace) -> None:
        if tally.is_of_use:
            figure = KeptEdit(self.rounding.label, self.rounding.mode)
            work.add(figure, tally.size + tally.excess, tally.size, tally.noise, tally.signal)

    def _keeping_the_edit(self, section: Section, unedited: Floats, work: Workspace) -> Floats:
        (edit, is_edited), mode = section.edit(), self.rounding.mode
        below, chosen = np.floor(section.places), np.rint(section.places)
        leanings = section.places - below - 0.5  # above 0, a value goes up

        def nearest_will_do() -> bool:
            edited = int(np.count_nonzero(is_edited))
            near = int(np.count_nonzero((np.abs(leanings) < NEAR_A_TIE) & is_edited))
            if section.is_searched:
                return is_even(edited, near, _SEARCHED_UNEVENNESS) and _arrives(section.errors(chosen), edit)
            return is_even(edited, near)

        if mode == "stochastic" or (mode == "auto" and not nearest_will_do()):
            dither = self._dither(unedited, section.start)
            leanings += dither if mode == "stochastic" else dither * is_edited
            chosen = below + (leanings > 0)

        errors, values = section.errors(chosen), section.values
        tally = Tally(_inner(edit, edit), _inner(errors, edit), _inner(errors, errors), _inner(values, values))
        if self.must_turn(tally):
            close = close_calls(leanings)
            chosen[close] = turned(section.at(close), chosen[close], leanings[close], tally)
        self.record(tally, work)
        return chosen

    def _dither(self, source: Floats, start: int) -> Floats:
        """Uniform between -0.5 and 0.5."""
        numbers = self.random_numbers(start, len(source), int(source.view(np.uint32).sum(dtype=np.uint32)))
        return (numbers.astype(np.float32) + 0.5) / 2**16


def _inner(one: Floats, other: Floats) -> float:
    """In fixed lanes, so that a fused loop can find the same sum."""
    with np.errstate(over="ignore", invalid="ignore"):
        terms = one * other
        if missing := -len(terms) % LANES:
            terms = np.concatenate([terms, np.zeros(missing, np.float32)])
        return float(terms.reshape(-1, LANES).sum(0).sum(dtype=np.float64))


def is_even(edited: int, near_a_tie: int, unevenness: float = _UNEVENNESS) -> bool:
    """Nearest keeps an edit if as many edited values lie near a tie as anywhere else: only those move."""
    expected = 2 * NEAR_A_TIE * edited
    by_chance = min(3 * math.sqrt(expected), 0.9 * expected)
    return abs(near_a_tie - expected) <= max(unevenness * expected, by_chance)


def _arrives(errors: Floats, edit: Floats) -> bool:
    """Whether the errors take no more of the edit back than chance would."""
    terms = (errors * edit).astype(np.float64)
    return bool(-terms.sum() <= _UNEVENNESS * _inner(edit, edit) + 3 * math.sqrt(np.square(terms).sum()))


def close_calls(leanings: Floats) -> NDArray[np.intp]:
    return np.flatnonzero(np.abs(leanings) < _NEAR_MISS)


def turned(close: Section, chosen: Floats, leanings: Floats, tally: Tally) -> Floats:
    """Turns the closest calls the other way, until the edit arrives at full strength. It updates `tally`."""
    below, (edit, _) = np.floor(close.places), close.edit()
    moves = (1 - 2 * (chosen - below)) * (close.places > below)  # to the other neighbour
    changes = (moves * close.steps).astype(np.float64)
    gains = changes * edit
    (helpful,) = np.nonzero(gains * tally.excess < 0)
    helpful = helpful[np.argsort(np.abs(leanings[helpful] * changes[helpful] / edit[helpful]))]
    sizes = np.abs(gains[helpful])
    turns = helpful[: np.searchsorted(np.cumsum(sizes) - sizes / 2, abs(tally.excess))]
    tally.excess += float(gains[turns].sum())
    tally.noise += float((changes[turns] * (changes[turns] + 2 * close.errors(chosen)[turns])).sum())
    chosen[turns] += moves[turns]
    return chosen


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
