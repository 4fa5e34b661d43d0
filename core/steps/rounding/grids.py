"""A grid is the set of values that a format can hold at each place of a tensor, once its scales are chosen."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import astuple, dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from ...engine import CHUNK
from ...engine.bits import Floats

SECTION = CHUNK // 4  # values that are rounded together, whatever range is asked for
_EXPONENT_BITS = np.uint32(0x7F800000)


@dataclass(frozen=True)
class Section:
    """Values with their places on a grid. The grid's points have whole numbers, so a place of 2.25 is nearest to 2.

    Near each value, the point with the number n stands for `offsets + n * steps`.
    """

    values: Floats
    unedited: Floats | None
    places: Floats
    steps: Floats
    offsets: Floats | None = None
    spacing: Floats | None = None  # for a float type, whose codes are not the numbers but these times them
    is_searched: bool = False  # the scales were chosen to suit exactly these values

    def at(self, where: NDArray[np.intp]) -> "Section":
        return self.mapped(lambda it: it[where])

    def mapped(self, pick: Callable[[Floats], Floats]) -> "Section":
        """The section of some of the values."""
        unedited, offsets = (None if it is None else pick(it) for it in (self.unedited, self.offsets))
        return Section(pick(self.values), unedited, pick(self.places), pick(self.steps), offsets)

    def errors(self, numbers: Floats) -> Floats:
        return numbers * self.steps - (self.values if self.offsets is None else self.values - self.offsets)

    def codes(self, numbers: Floats) -> Floats:
        if self.spacing is None:
            return numbers
        return torch.from_numpy(numbers * self.spacing).copysign_(torch.from_numpy(self.places)).numpy()  # for -0


class Grid(ABC):
    """Values come as a matrix with a row for each run that shares its scales. `scales` has the same rows."""

    scales_per_run = 1
    section_size = SECTION

    @property
    @abstractmethod
    def seed(self) -> object:
        """Joins the seed of the dither, so that a later rounding to another grid gets other random numbers."""

    @abstractmethod
    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        """The values, flat, with their places."""

    def nearest(self, values: Floats, scales: Floats) -> Floats:
        """The nearest codes. A grid may know a shorter way to them."""
        section = self.section(values, None, scales)
        return section.codes(np.rint(section.places))


@dataclass(frozen=True)
class NumberGrid(Grid):
    """The numbers of a float type, or the integers, from `-limit` to `limit`, times one scale for each run."""

    relative_spacing: float  # between neighbours, as a share of the power of two below them; 0 for integers
    least_spacing: float
    limit: float = math.inf

    @classmethod
    def integers(cls, limit: int) -> "NumberGrid":
        return cls(0, 1, limit)

    @classmethod
    def of(cls, dtype: torch.dtype, limit: float = math.inf) -> "NumberGrid":
        info = torch.finfo(dtype)
        return cls(info.eps, info.eps * info.tiny, limit)

    @classmethod
    def within(cls, dtype: torch.dtype) -> "NumberGrid":
        return cls.of(dtype, torch.finfo(dtype).max)

    @property
    def seed(self) -> object:
        return astuple(self)

    def spacing(self, numbers: Floats) -> Floats:
        """The gap between the two neighbours of each number. It is a power of two, so dividing by it is exact."""
        powers: Floats = (numbers.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
        powers *= np.float32(self.relative_spacing)
        return np.maximum(powers, np.float32(self.least_spacing), out=powers)

    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        quotients = divided(values, scales)
        quotients.clip(-self.limit, self.limit, out=quotients)
        spacing = self.spacing(quotients)
        steps = spacing if unedited is None else spacing * scales  # nearest rounding has no use for their true size
        places = np.divide(quotients, spacing, out=quotients)
        return Section(values.ravel(), unedited, places.ravel(), steps.ravel(), spacing=spacing.ravel())

    def nearest(self, values: Floats, scales: Floats) -> Floats:
        if self.relative_spacing or self.least_spacing != 1:
            return super().nearest(values, scales)
        quotients = torch.from_numpy(values) / torch.from_numpy(np.where(scales == 0, np.inf, scales))
        return quotients.round_().clamp_(-self.limit, self.limit).numpy()


INT8_GRID = NumberGrid.integers(127)
E4M3_GRID = NumberGrid.of(torch.float8_e4m3fn, 448)


def divided(values: Floats, scales: Floats) -> Floats:
    """A run that is too small for any scale becomes zeros."""
    return values / scales if scales.all() else np.divide(values, scales, np.zeros_like(values), where=scales != 0)
