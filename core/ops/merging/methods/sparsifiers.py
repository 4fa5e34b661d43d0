"""Ways to thin a delta out to a `density`."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from ....engine import Step
from ....steps.functions import Chunked, RowWise, Summary, Whole
from ....steps.trimming import largest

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


def by_size(delta: Step, thinning: Thinning) -> Step:
    """TIES' trimming: keep the floor(density * n) largest entries, and at least one."""
    return largest(delta, max(1, int(thinning.density * delta.numel)), thinning.label)


def at_random(delta: Step, thinning: Thinning) -> Step:
    def drop(rows: slice, values: torch.Tensor) -> torch.Tensor:
        return values * (thinning.chances(rows.start, values) < thinning.density)

    return _rescaled(delta, RowWise(drop, delta, 1, thinning.label), thinning.label)


def by_rank(delta: Step, thinning: Thinning) -> Step:
    """DELLA's sampling: an entry's chance to stay rises with its magnitude's rank along the second dimension."""
    shape = thinning.shape if len(thinning.shape) > 1 else (1, delta.numel)
    width = math.prod(shape[1:])
    spread = min(_DELLA_SPREAD, thinning.density, 1 - thinning.density)

    def drop(rows: slice, values: torch.Tensor) -> torch.Tensor:
        values = values.view(len(values), shape[1], -1)
        ladder = torch.linspace(-spread, spread, shape[1], device=values.device) * (shape[1] > 1) + thinning.density
        chances = torch.empty_like(values).scatter_(1, _smallest_first(values), ladder[:, None].expand_as(values))
        return values * (thinning.chances(rows.start * width, values) < chances)

    return _rescaled(delta, RowWise(drop, delta, width, thinning.label, device=thinning.device), thinning.label)


def _smallest_first(values: torch.Tensor) -> torch.Tensor:
    """A stable argsort of the magnitudes. On the CPU, indices are packed under the values for numpy's faster sort."""
    if values.device.type != "cpu":
        return values.abs().argsort(dim=1, stable=True)
    keys = values.abs().view(torch.int32).long() << 32 | torch.arange(values.shape[1], device="cpu")[:, None]
    keys.numpy().sort(axis=1)
    return keys.bitwise_and_(0xFFFFFFFF)


def _rescaled(delta: Step, thinned: Step, label: str) -> Step:
    """The sparsified delta, rescaled to the L1 norm of the original."""

    def magnitudes(*pieces: torch.Tensor) -> torch.Tensor:
        return torch.stack([piece.abs().sum(dtype=torch.float64) for piece in pieces])

    def ratio(norms: torch.Tensor) -> torch.Tensor:
        before, after = norms.tolist()
        return torch.tensor(before / after if after >= _NEGLIGIBLE else 1.0)

    factor = Whole(ratio, [Summary(magnitudes, [delta, thinned], 2, label)], 1, label)
    return Chunked(torch.mul, [thinned], label, [factor])
