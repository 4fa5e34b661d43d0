"""The search for GGUF's scales. Its many short calls to numpy would also make the workers fight over the GIL."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numpy import float32

from ...engine import CHUNK, Step
from ...engine.bits import Floats
from ...quant.gguf.search import LEAST_STEP, Groups
from ..terms import Sum
from .compiler import FLOATS, inlined, kernel

_MATRIX = types.float32[:, ::1]  # a row for each place in a group
_ARGUMENTS = (_MATRIX, _MATRIX, FLOATS, FLOATS, types.float32, types.float32, _MATRIX)
_WIDTH = 64  # groups at a time
_UNWEIGHTED = np.empty((0, 0), float32)


@inlined
def _ratio(above: float32, below: float32) -> float32:
    quotient: float32 = above / (below if np.abs(below) > float32(1e-20) else float32(np.inf))
    return quotient


@inlined
def _total(terms: Floats, out: Floats) -> None:
    """Add up the terms by halves, in the order of the plain search."""
    count = len(terms)
    while count > _WIDTH:
        count //= 2
        lower, upper = terms[:count], terms[count:]
        for i in range(count):
            lower[i] += upper[i]
    for i in range(len(out)):
        out[i] = terms[i]


@inlined
def _sums(
    values: Floats,
    weights: Floats,
    steps: Floats,
    offsets: Floats,
    low: float32,
    high: float32,
    out: Floats,
    of_errors: bool,
) -> None:
    terms = np.zeros((len(out), len(values) * _WIDTH), float32)
    used, inverse, ones = np.empty(_WIDTH, float32), np.empty(_WIDTH, float32), np.ones(_WIDTH, float32)
    for first in range(0, len(steps), _WIDTH):
        part = slice(first, first + _WIDTH)
        step, offset = steps[part], offsets[part]
        for i in range(len(step)):
            used[i] = float32(LEAST_STEP) if of_errors and step[i] == 0 else step[i]
            inverse[i] = _ratio(float32(1), used[i])
        for row in range(len(values)):
            value, weight, at = values[row][part], weights[row][part] if len(weights) else ones, row * _WIDTH
            firsts, squares, products = terms[0][at:], terms[len(out) // 2][at:], terms[-1][at:]
            for i in range(len(value)):
                place = (value[i] - offset[i]) * inverse[i]
                code = min(max(np.rint(place), low), high)
                if of_errors:
                    firsts[i] = (code - place) * (code - place) * weight[i]
                else:
                    weighted = code * weight[i]
                    firsts[i], squares[i], products[i] = weighted, weighted * code, weighted * value[i]
        for which in range(len(out)):
            _total(terms[which], out[which][part])
        if of_errors:
            errors = out[0][part]
            for i in range(len(errors)):
                errors[i] *= used[i] * used[i]


@kernel(*_ARGUMENTS)
def _errors(
    values: Floats, weights: Floats, steps: Floats, offsets: Floats, low: float32, high: float32, out: Floats
) -> None:
    _sums(values, weights, steps, offsets, low, high, out, True)


@kernel(*_ARGUMENTS)
def _moments(
    values: Floats, weights: Floats, steps: Floats, offsets: Floats, low: float32, high: float32, out: Floats
) -> None:
    _sums(values, weights, steps, offsets, low, high, out, False)


@kernel(types.float32[:, :, ::1], types.float32[:, :, ::1])
def _arrange(blocks: Floats, out: Floats) -> None:
    for first in range(0, len(blocks), _WIDTH):
        for group in range(out.shape[1]):
            for place in range(len(out)):
                row = out[place, group, first : first + _WIDTH]
                for i in range(len(row)):
                    row[i] = blocks[first + i, group, place]


@kernel(_MATRIX, _MATRIX, FLOATS)
def _weighted_sums(values: Floats, weights: Floats, out: Floats) -> None:
    terms = np.zeros(len(values) * _WIDTH, float32)
    for first in range(0, len(out), _WIDTH):
        part = slice(first, first + _WIDTH)
        for row in range(len(values)):
            value, own = values[row][part], terms[row * _WIDTH :]
            for i in range(len(value)):
                own[i] = value[i] * weights[row, first + i] if len(weights) else value[i]
        _total(terms, out[part])


@kernel(_MATRIX, FLOATS, FLOATS, FLOATS, types.boolean)
def _refit(moments: Floats, masses: Floats, sums: Floats, old_steps: Floats, has_no_sign: bool) -> None:
    """`Groups.fitted` for a type with minima. The errors, steps and offsets take the place of the moments."""
    first, second, third = moments[0], moments[1], moments[2]
    for i in range(len(masses)):
        codes, squares, products, mass, total = first[i], second[i], third[i], masses[i], sums[i]
        mean_code = codes / mass
        spread, covariance = squares - mean_code * codes, products - mean_code * total
        step = _ratio(covariance, spread) if spread > float32(1e-4) * squares else old_steps[i]
        offset = total / mass - step * mean_code
        error = step * (step * spread - float32(2) * covariance)
        if has_no_sign and offset > 0:
            step, offset = _ratio(products, squares), float32(0)
            error = total * total / mass - step * products
        first[i], second[i], third[i] = error, step, offset


@kernel(FLOATS, FLOATS, FLOATS, FLOATS, FLOATS)
def _where_less(error: Floats, least: Floats, new: Floats, old: Floats, out: Floats) -> None:
    for i in range(len(out)):
        either = new[i], old[i]  # both are loaded, so that it needs no branch
        out[i] = either[0] if error[i] < least[i] else either[1]


class FusedGroups(Groups):
    def where_less(self, error: Floats, least: Floats, new: Floats, old: Floats) -> Floats:
        out = np.empty(error.shape, float32)
        _where_less(error.ravel(), least.ravel(), new.ravel(), old.ravel(), out.ravel())
        return out

    def arranged(self, blocks: Floats) -> Floats:
        grouped = np.ascontiguousarray(blocks).reshape(len(blocks), -1, self.kind.group)
        _arrange(grouped, out := np.empty(grouped.shape[::-1], float32))
        return out

    def totals(self) -> tuple[Floats, Floats]:
        values, weights = self._matrices()
        masses, sums = np.full((2, *self.values.shape[1:]), len(values), float32)
        if self.is_weighted:
            _weighted_sums(weights, _UNWEIGHTED, masses.ravel())
        _weighted_sums(values, weights, sums.ravel())
        return masses, sums

    def fitted(self, steps: Floats, offsets: Floats) -> tuple[Floats, Floats, Floats]:
        if not self.kind.has_minimum:
            return super().fitted(steps, offsets)
        found = self._run(_moments, 3, steps, offsets)
        _refit(found.reshape(3, -1), self.mass.ravel(), self.sum.ravel(), steps.ravel(), self.kind.scale_bits > 0)
        return found[0], found[1], found[2]

    def error(self, steps: Floats, offsets: Floats) -> Floats:
        error: Floats = self._run(_errors, 1, steps, offsets)[0]
        return error

    def moments(self, steps: Floats, offsets: Floats) -> tuple[Floats, Floats, Floats]:
        codes, squares, products = self._run(_moments, 3, steps, offsets)
        return codes, squares, products

    def _run(self, loop: Any, results: int, steps: Floats, offsets: Floats) -> Floats:
        out = np.empty((results, steps.size), float32)
        loop(*self._matrices(), steps.ravel(), offsets.ravel(), *self.range, out)
        return out.reshape(results, *steps.shape)

    def _matrices(self) -> tuple[Floats, Floats]:
        values = self.values.reshape(len(self.values), -1)
        return values, _UNWEIGHTED if self.weights is None else self.weights.reshape(values.shape)


def fused(plain: Any, operands: Sequence[Sum]) -> Step:
    """Give the search its kernels. `plain` is the rewrite's own copy of the step, so it may be changed."""
    plain.function = replace(plain.function, groups=FusedGroups)
    plain.count = CHUNK // plain.function.kind.size  # the kernels keep to the cache by themselves
    step: Step = plain
    return step
