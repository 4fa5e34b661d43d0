"""Ways to thin a delta out to a `density`."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ....engine import CHUNK, Step, Workspace
from ....steps.devices import call_on
from ....steps.functions import Chunked, RowWise, Whole
from ....steps.rounding import finite_peak
from .geometry import total_magnitude

_DELLA_SPREAD = 0.15
_NEGLIGIBLE = 1e-7


@dataclass(frozen=True)
class Thinning:
    shape: tuple[int, ...]
    density: float
    seed: str  # differs for each tensor and each model
    device: torch.device
    label: str

    def chances(self, start: int, like: torch.Tensor) -> torch.Tensor:
        """Uniform numbers that depend only on the seed and the position."""
        generator = np.random.PCG64(int.from_bytes(hashlib.sha256(self.seed.encode()).digest(), "little"))
        numbers = np.random.Generator(generator.advance(start)).random(like.numel())
        return torch.from_numpy(numbers).view(like.shape).to(like.device)


Sparsifier = Callable[[Step, Thinning], Step]


class Largest(Step):
    """Exactly floor(density n) entries, and at least one. Among equals, the earliest stay.

    It is a step of its own so that it can select within its result: a fresh copy would cost more than the selection.
    """

    is_whole = True

    def __init__(self, delta: Step, thinning: Thinning) -> None:
        super().__init__(delta.numel, torch.float32, thinning.label, whole_inputs=[delta])
        self._count, self._device = max(1, int(thinning.density * delta.numel)), thinning.device

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        (values,) = given
        finite_peak(values, self.origin, work)
        select = partial(select_threshold, count=self._count)
        threshold = float(call_on(self._device, select, [torch.abs(values, out=out)], self.origin, work))
        torch.hardshrink(values, threshold, out=out)
        places_left = self._count - sum(int(np.count_nonzero(kept.numpy() != 0)) for kept in out.split(CHUNK))
        for piece, kept in zip(values.split(CHUNK), out.split(CHUNK), strict=True):
            if places_left and threshold:
                equals = np.flatnonzero(piece.abs().numpy() == threshold)[:places_left]
                kept[equals], places_left = piece[equals], places_left - len(equals)


def select_threshold(magnitudes: torch.Tensor, count: int) -> torch.Tensor:
    """The `count`-th largest, by selection: sorting is many times slower. It may reorder `magnitudes`."""
    position = len(magnitudes) - count
    if magnitudes.device.type != "cpu":
        return magnitudes.kthvalue(position + 1).values
    magnitudes.numpy().partition(position)
    return magnitudes[position]


def at_random(delta: Step, thinning: Thinning) -> Step:
    def drop(rows: slice, values: torch.Tensor) -> torch.Tensor:
        return values * (thinning.chances(rows.start, values) < thinning.density)

    return _rescaled(delta, RowWise(drop, delta, 1, thinning.label), thinning.label)


def by_rank(delta: Step, thinning: Thinning) -> Step:
    """The chance to stay rises with an entry's rank along the second dimension."""
    shape = thinning.shape if len(thinning.shape) > 1 else (1, delta.numel)
    width, spread = math.prod(shape[1:]), min(_DELLA_SPREAD, thinning.density, 1 - thinning.density)

    def drop(rows: slice, values: torch.Tensor) -> torch.Tensor:
        values = values.view(len(values), shape[1], -1)
        ladder = torch.linspace(-spread, spread, shape[1], device=values.device) * (shape[1] > 1) + thinning.density
        order = values.abs().argsort(dim=1, stable=True)
        chances = torch.empty_like(values).scatter_(1, order, ladder[:, None].expand_as(values))
        return values * (thinning.chances(rows.start * width, values) < chances)

    return _rescaled(delta, RowWise(drop, delta, width, thinning.label, device=thinning.device), thinning.label)


def _rescaled(delta: Step, thinned: Step, label: str) -> Step:
    """Back to the L1 norm that it had."""

    def ratio(before: torch.Tensor, after: torch.Tensor) -> torch.Tensor:
        remaining = total_magnitude(after)
        return torch.tensor(total_magnitude(before) / remaining if remaining >= _NEGLIGIBLE else 1.0)

    return Chunked(torch.mul, [thinned], label, [Whole(ratio, [delta, thinned], 1, label)])
