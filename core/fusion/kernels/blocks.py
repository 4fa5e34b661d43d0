"""The two loops in which the search for GGUF's scales spends its time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types
from numpy import float32

from ...engine import Step
from ...engine.bits import Floats
from ...quant.gguf.search import LEAST_STEP, Groups, ratio
from ..terms import Sum
from .compiler import FLOATS, inlined, kernel

_MATRIX = types.float32[:, ::1]  # a row for each place in a group
_ARGUMENTS = (_MATRIX, _MATRIX, FLOATS, FLOATS, types.float32, types.float32, _MATRIX)
_WIDTH = 64  # groups at a time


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
    inverses: Floats,
    offsets: Floats,
    low: float32,
    high: float32,
    out: Floats,
    of_errors: bool,
) -> None:
    terms = np.zeros((len(out), len(values) * _WIDTH), float32)
    for first in range(0, len(inverses), _WIDTH):
        part = slice(first, first + _WIDTH)
        inverse, offset = inverses[part], offsets[part]
        for row in range(len(values)):
            value, weight, at = values[row][part], weights[row % len(weights)][part], row * _WIDTH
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


@kernel(*_ARGUMENTS)
def _errors(
    values: Floats, weights: Floats, inverses: Floats, offsets: Floats, low: float32, high: float32, out: Floats
) -> None:
    _sums(values, weights, inverses, offsets, low, high, out, True)


@kernel(*_ARGUMENTS)
def _moments(
    values: Floats, weights: Floats, inverses: Floats, offsets: Floats, low: float32, high: float32, out: Floats
) -> None:
    _sums(values, weights, inverses, offsets, low, high, out, False)


class FusedGroups(Groups):
    def error(self, steps: Floats, offsets: Floats) -> Floats:
        steps = np.where(steps == 0, float32(LEAST_STEP), steps)
        error: Floats = self._run(_errors, 1, steps, offsets)[0] * (steps * steps)
        return error

    def moments(self, steps: Floats, offsets: Floats) -> tuple[Floats, Floats, Floats]:
        codes, squares, products = self._run(_moments, 3, steps, offsets)
        return codes, squares, products

    def _run(self, loop: Any, results: int, steps: Floats, offsets: Floats) -> Floats:
        values = self.values.reshape(len(self.values), -1)
        weights = np.ones_like(values[:1]) if self.weights is None else self.weights.reshape(values.shape)
        out = np.empty((results, steps.size), float32)
        loop(values, weights, ratio(float32(1), steps).ravel(), offsets.ravel(), *self.range, out)
        return out.reshape(results, *steps.shape)


def fused(plain: Any, operands: Sequence[Sum]) -> Step:
    """Give the search its kernels. `plain` is the rewrite's own copy of the step, so it may be changed."""
    plain.function = replace(plain.function, groups=FusedGroups)
    step: Step = plain
    return step
