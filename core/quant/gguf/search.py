"""Finding the scales of blocks that leave the least error. docs/methods.md gives the method.

Values are arranged as (place in the group, group, block), so that every operation runs along many groups at once.
There are only elementwise operations, and sums are taken in a fixed order, so every machine finds the same bytes.
"""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from ...engine.bits import Floats
from .layouts import Fields
from .types import BlockType

HALF_LIMIT = float(np.finfo(np.float16).max)
_LEAST_HALF = float(np.finfo(np.float16).smallest_subnormal)
LEAST_STEP = _LEAST_HALF / 64
_RIDGE = np.float32(1.001)

# What is tried, by the bits of a code: without importance, and with it, where the best lies further afield.
# How far each end of a group's range is moved in, in steps.
_SHRINKS = {
    2: ((0, 0.6), (0, 0.6)),
    4: ((-0.25, 0.3), (-0.45, 0, 0.4)),
    5: ((-0.25, 0.3), (-0.5, -0.05, 0.4)),
}
# For signed codes, by how much a group's peak is made to pass the last code.
_OVERSHOOTS = {
    3: ((-0.6, -0.2, 0.2), (-1.5, -1.2, -0.9, -0.6, -0.3, 0, 0.3, 0.6, 1)),
    4: ((-0.9, -0.45, 0, 0.45), (-2, -1.6, -1.2, -0.9, -0.6, -0.3, 0, 0.3, 0.6, 1)),
    5: ((-1, -0.5, 0, 0.4), (-3, -2.5, -2, -1.6, -1.2, -0.8, -0.4, 0, 0.4, 0.8)),
    6: ((0,), (0,)),
    8: ((), ()),
}
# The neighbours of a signed scale, away from zero.
_NEIGHBOURS = {3: (range(-2, 3), range(-4, 5)), 6: (range(-2, 10), range(-4, 16))}


def search(groups: "Groups") -> Fields:
    """All the fields of each block but its codes."""
    kind = groups.kind
    steps, offsets = _free_grid(groups)
    if not kind.scale_bits:
        return {"d": _half(steps).T, "m": _half(offsets).T}
    return _scales_with_minima(groups, steps, offsets) if kind.has_minimum else _signed_scales(groups, steps)


class Groups:
    """The values of some blocks, with the two measures that a search takes of each grid that it tries."""

    def __init__(self, kind: BlockType, values: Floats, importance: Floats | None) -> None:
        """`values` has a row for each block, and so has `importance`, which is above zero."""

        self.kind, self.is_weighted = kind, importance is not None
        self.values = self.arranged(values)
        self.weights = None if importance is None else self.arranged(importance)
        self._places, self._codes = np.empty_like(self.values), np.empty_like(self.values)
        self.range = np.float32(-kind.zero), np.float32(kind.top - kind.zero)
        self.mass, self.sum = self.totals()

    def arranged(self, blocks: Floats) -> Floats:
        return np.ascontiguousarray(blocks.reshape(len(blocks), -1, self.kind.group).transpose(2, 1, 0))

    def totals(self) -> tuple[Floats, Floats]:
        """Of each group's weights, and of its weighted values."""
        return _total(self._weighted(np.ones_like(self.values))), _total(self._weighted(self.values.copy()))

    def codes(self, steps: Floats, offsets: Floats) -> Floats:
        """The nearest codes, counted from the code for zero. The next call overwrites them."""
        shifted = np.subtract(self.values, offsets, out=self._places) if self.kind.has_minimum else self.values
        np.multiply(shifted, ratio(np.float32(1), steps), out=self._places)
        codes: Floats = np.rint(self._places, out=self._codes).clip(*self.range, out=self._codes)
        return codes

    def error(self, steps: Floats, offsets: Floats) -> Floats:
        steps = np.where(steps == 0, np.float32(LEAST_STEP), steps)
        misses = np.subtract(self.codes(steps, offsets), self._places, out=self._places)
        return _total(self._weighted(np.square(misses, out=misses))) * (steps * steps)

    def moments(self, steps: Floats, offsets: Floats) -> tuple[Floats, Floats, Floats]:
        """The weighted sums of the nearest codes, of their squares, and of their products with the values."""
        codes = self.codes(steps, offsets)
        weighted = codes if self.weights is None else np.multiply(codes, self.weights)
        squares = _total(np.multiply(weighted, codes, out=self._places))
        products = _total(np.multiply(weighted, self.values, out=self._places))
        return _total(weighted), squares, products

    def fitted(self, steps: Floats, offsets: Floats) -> tuple[Floats, Floats, Floats]:
        """Refit a grid to its own codes by least squares. Gives the error less a constant, the steps and offsets."""
        codes, squares, products = self.moments(steps, offsets)
        if not self.kind.has_minimum:
            steps = ratio(products, squares)
            return -steps * products, steps, offsets
        mean_code = codes / self.mass
        spread, covariance = squares - mean_code * codes, products - mean_code * self.sum
        steps = np.where(spread > np.float32(1e-4) * squares, ratio(covariance, spread), steps)
        offsets = self.sum / self.mass - steps * mean_code
        error = steps * (steps * spread - 2 * covariance)
        if self.kind.scale_bits and (is_above := offsets > 0).any():
            through_zero = ratio(products, squares)
            error = np.where(is_above, self.sum * self.sum / self.mass - through_zero * products, error)
            steps, offsets = np.where(is_above, through_zero, steps), np.minimum(offsets, 0)
        return error, steps, offsets

    def least(self, candidates: Iterable[tuple[Floats, ...]]) -> tuple[Floats, ...]:
        """Each candidate is errors, then choices. For each group, the choices with the least error."""
        best, *others = candidates
        for other in others:
            pairs = zip(other, best, strict=True)
            best = tuple(self.where_less(other[0], best[0], new, old) for new, old in pairs)
        return best[1:]

    def where_less(self, error: Floats, least: Floats, new: Floats, old: Floats) -> Floats:
        return np.where(error < least, new, old)

    def _weighted(self, terms: Floats) -> Floats:
        return terms if self.weights is None else np.multiply(terms, self.weights, out=terms)


def _free_grid(groups: Groups) -> tuple[Floats, Floats]:
    """Each group's best step and offset, if those could be any numbers."""
    kind, low, high = groups.kind, groups.values.min(0), groups.values.max(0)
    if kind.has_minimum:
        low = np.minimum(low, 0) if kind.scale_bits else low  # `n` has no sign
        step = (high - low) / np.float32(kind.top)
        shrinks = product(map(np.float32, _SHRINKS[kind.bits][groups.is_weighted]), repeat=2)
        tries = [(step * (1 - (a + b) / np.float32(kind.top)), low + a * step) for a, b in shrinks]
    else:
        peak, zeros = np.where(high > -low, high, low), np.zeros_like(low)
        tries = [(peak / np.float32(-kind.zero - it), zeros) for it in _OVERSHOOTS[kind.bits][groups.is_weighted]]
        if not tries:  # with 8 bits, a search gains too little
            return np.abs(peak) / np.float32(kind.zero - 1), zeros
    steps, offsets = groups.least(groups.fitted(*grid) for grid in tries)
    return groups.fitted(steps, offsets)[1:]


def _scales_with_minima(groups: Groups, steps: Floats, offsets: Floats) -> Fields:
    most, middle = np.float32(2**groups.kind.scale_bits - 1), np.float32(groups.kind.top / 2)
    d, m = _unit(steps.max(0) / most), _unit(-offsets.min(0) / most)

    def tries() -> Iterator[tuple[Floats, Floats, Floats]]:
        for s in _on_both_sides(steps / d, most):
            for n in _on_both_sides((middle * (d * s - steps) - offsets) / m, most):  # the grid's middle stays
                yield groups.error(d * s, -m * n), s, n

    s, n = groups.least(tries())
    codes, squares, products = groups.moments(d * s, -m * n)
    # Least squares again, for the whole block. One value may outweigh all others, hence the ridge and the second turn.
    terms = (s * s * squares, s * n * codes, n * n * groups.mass, s * products, n * groups.sum)
    ss, sn, nn, sx, nx = map(_total, terms)
    pull_d, pull_m = sx - d * ss + m * sn, d * sn - m * nn - nx
    d = _half(d + ratio(pull_d * nn * _RIDGE + pull_m * sn, ss * nn * _RIDGE * _RIDGE - sn * sn)).astype(np.float32)
    m = np.where(nn > 0, ratio(d * sn - nx, nn), m)
    return {"d": _half(d)[:, None], "m": _half(m)[:, None], "s": np.concatenate([s, n]).T.astype(np.uint8, order="C")}


def _signed_scales(groups: Groups, steps: Floats) -> Fields:
    kind, zeros = groups.kind, np.zeros_like(steps)
    low, high, most = steps.min(0), steps.max(0), np.float32(kind.scale_zero)
    peak = np.where(high > -low, high, low)
    d = np.copysign(_unit(np.abs(peak) / most), -peak)
    nearest = np.rint(steps / d)
    outwards = np.copysign(np.float32(1), nearest)
    tries = (
        (nearest + outwards * np.float32(it)).clip(-most, most - 1) for it in _NEIGHBOURS[kind.bits][groups.is_weighted]
    )
    (s,) = groups.least((groups.error(d * s, zeros), s) for s in tries)
    _, squares, products = groups.moments(d * s, zeros)
    d = ratio(_total(s * products), _total(s * s * squares))
    return {"d": _half(d)[:, None], "s": (s + most).T.astype(np.uint8, order="C")}


def _on_both_sides(numbers: Floats, most: np.float32) -> tuple[Floats, Floats]:
    below = np.floor(numbers).clip(0, most - 1)
    return below, below + 1


def _total(terms: Floats) -> Floats:
    """The sum along the first axis, added by halves. It overwrites `terms`."""
    while (half := len(terms) // 2) > 1:
        terms = np.add(terms[:half], terms[half:], out=terms[:half])
    total: Floats = terms[0] + terms[1]
    return total


def ratio(above: Floats | np.float32, below: Floats) -> Floats:
    """The quotient, or zero where there is next to nothing to divide by."""
    return above / np.where(np.abs(below) > np.float32(1e-20), below, np.float32(np.inf))


def _half(numbers: Floats) -> NDArray[np.float16]:
    return np.array(numbers.clip(-HALF_LIMIT, HALF_LIMIT) + np.float32(0), np.float16)  # no zero keeps a sign


def _unit(numbers: Floats) -> Floats:
    """A positive fp16 that is hardly less than the number, even where fp16 has few bits left."""
    return _half(np.maximum(numbers, 0) + np.float32(0.51 * _LEAST_HALF)).astype(np.float32)
