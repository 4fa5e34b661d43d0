"""Measuring how much of a small edit a rounding keeps, and restoring the rest.

The weights of an 8-bit or 4-bit model lie on a grid. After a small edit each is still nearest to where it was, so
rounding to nearest takes the edit back. docs/methods.md gives the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...basics.report import Report
from ...engine import Entry, Figure, totals
from ...engine.bits import Floats
from .grids import Section

LANES = 512  # partial sums of an inner product
FP32_NOISE = 1e-6  # a change below this share of a value is no edit
NEAR_A_TIE = 0.1  # of the spacing, to either side
_UNEVENNESS = 0.04  # how much of an edit `auto` lets nearest lose
_SEARCHED_UNEVENNESS = 0.8  # a search for scales thins the ties out by itself, which loses nothing
_MAY_FLIP = 0.05  # of the spacing, to either side of a tie
_ACCEPTABLE = (0.95, 1.05)


@dataclass
class Tally:
    """Inner products over a section."""

    size: float  # of the edit with itself
    excess: float  # of the errors with the edit: 0 if it arrives at exactly its strength
    noise: float  # of the errors with themselves
    signal: float  # of the values with themselves

    @classmethod
    def of(cls, values: Floats, edit: Floats, errors: Floats) -> "Tally":
        return cls(_inner(edit, edit), _inner(errors, edit), _inner(errors, errors), _inner(values, values))

    @property
    def is_valid(self) -> bool:
        """False if nothing was edited, or if a vast value, such as a mask's, overflowed its square."""
        return self.size > 0 and math.isfinite(self.size + self.excess + self.noise + self.signal)


def edit_of(section: Section) -> tuple[Floats, NDArray[np.bool_]]:
    """How much each value was changed, and whether it was."""
    edit = section.values - (section.values if section.unedited is None else section.unedited)
    is_edited = np.abs(edit) > np.abs(section.values) * np.float32(FP32_NOISE)
    edit *= is_edited
    return edit, is_edited


def nearest_keeps(
    section: Section, nearest: Floats, margins: Floats, edit: Floats, is_edited: NDArray[np.bool_]
) -> bool:
    """True if the edit survives rounding to nearest, which adds the least noise."""
    edited = int(np.count_nonzero(is_edited))
    near = int(np.count_nonzero((np.abs(margins) < NEAR_A_TIE) & is_edited))
    if section.is_searched:
        return is_even(edited, near, _SEARCHED_UNEVENNESS) and _is_uncorrelated(section.errors(nearest), edit)
    return is_even(edited, near)


def is_even(edited: int, near_a_tie: int, unevenness: float = _UNEVENNESS) -> bool:
    """True if as many edited values lie near a tie as anywhere else. Only those can move to another code."""
    expected = 2 * NEAR_A_TIE * edited
    by_chance = min(3 * math.sqrt(expected), 0.9 * expected)
    return abs(near_a_tie - expected) <= max(unevenness * expected, by_chance)


def _is_uncorrelated(errors: Floats, edit: Floats) -> bool:
    """True if the rounding errors do not oppose the edit beyond chance."""
    terms = (errors * edit).astype(np.float64)
    return bool(-terms.sum() <= _UNEVENNESS * _inner(edit, edit) + 3 * math.sqrt(np.square(terms).sum()))


def _inner(one: Floats, other: Floats) -> float:
    """The inner product, summed in fixed lanes so that a fused loop can find the same sum."""
    with np.errstate(over="ignore", invalid="ignore"):
        terms = one * other
        if missing := -len(terms) % LANES:
            terms = np.concatenate([terms, np.zeros(missing, np.float32)])
        return float(terms.reshape(-1, LANES).sum(0).sum(dtype=np.float64))


def near_ties(margins: Floats) -> NDArray[np.intp]:
    """The positions of the values that could have gone to their other neighbour at little cost."""
    return np.flatnonzero(np.abs(margins) < _MAY_FLIP)


def flipped(near: Section, numbers: Floats, margins: Floats, tally: Tally) -> Floats:
    """Move the cheapest near ties to their other neighbour until the edit has its full strength, and update `tally`."""
    edit, _ = edit_of(near)
    below = np.floor(near.places)
    moves = (1 - 2 * (numbers - below)) * (near.places > below)
    changes = (moves * near.steps).astype(np.float64)
    gains = changes * edit
    (helpful,) = np.nonzero(gains * tally.excess < 0)
    helpful = helpful[np.argsort(np.abs(margins[helpful] * changes[helpful] / edit[helpful]))]
    sizes = np.abs(gains[helpful])
    flips = helpful[: np.searchsorted(np.cumsum(sizes) - sizes / 2, abs(tally.excess))]
    tally.excess += float(gains[flips].sum())
    tally.noise += float((changes[flips] * (changes[flips] + 2 * near.errors(numbers)[flips])).sum())
    numbers[flips] += moves[flips]
    return numbers


@dataclass(frozen=True)
class KeptEdit(Figure):
    mode: str

    def describe(self, report: Report, entries: Sequence[Entry]) -> None:
        along, size, noise, signal = totals(entries)
        kept = round(100 * along / size) / 100
        noise_share = math.sqrt(noise / signal) if signal else 0
        report.add(self.origin, f"{kept:.0%} of the edit is kept; rounding adds {noise_share:.2%} of noise")
        if not _ACCEPTABLE[0] <= kept <= _ACCEPTABLE[1]:
            remedy = "Set `rounding` to `auto`" if self.mode == "nearest" else "Choose a format with more bits"
            report.warn(f"{self.origin}: after rounding, the LoRA or merge has {kept:.0%} of its strength. {remedy}.")
