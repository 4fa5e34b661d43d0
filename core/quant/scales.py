"""Ways to fit scales that several formats share, and to keep those of a model that was quantized before."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine import Step
from ..engine.bits import Floats
from ..model.tensor import LazyTensor, QuantizedTensor
from ..steps.functions import Scales, Whole
from .format import Weights
from .names import SCALE_NAMES

TINY = torch.finfo(torch.float32).tiny
_SMALL_EDIT = 0.2  # of a step


def peaks(runs: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each row, as a column."""
    return torch.maximum(-runs.amin(1, keepdim=True), runs.amax(1, keepdim=True)).float().abs()


def row_scales(weights: Weights, limit: float, old_formats: tuple[str, ...], least: float = TINY) -> Step:
    """For each row, the scale that maps its peak onto the code `limit`.

    If the layer was in one of `old_formats`, a row keeps its old scale while its peak would lose half a code at most,
    and leave no more than a tenth of the codes unused.
    """

    def choose(runs: torch.Tensor, *old: torch.Tensor) -> torch.Tensor:
        needed = (peaks(runs) / limit).clamp(min=least)
        if not old:
            return needed
        drift = needed / old[0]
        return torch.where((drift >= 0.9) & (drift <= 1 + 0.5 / limit), old[0], needed)

    rows, label = weights.tensor.rows, weights.rounding.label
    old = scales_of(weights.source, old_formats)
    if old and old.numel == rows:
        return Scales(choose, [weights.compact, old], rows, label)
    return Scales(choose, [weights.compact], rows, label, [old] if old else [])


def keeps_its_grid(edits: Floats, steps: Floats) -> NDArray[np.bool_]:
    """For each row: whether its edit is so small that a grid fitted anew would only add its own error."""
    is_small: NDArray[np.bool_] = np.square(edits).mean(1) <= _SMALL_EDIT**2 * np.square(steps).mean(1)
    return is_small


def scales_of(source: LazyTensor | None, formats: tuple[str, ...], names: tuple[str, ...] = SCALE_NAMES) -> Step | None:
    """The scales of a tensor, if it is in one of these formats."""
    if isinstance(source, QuantizedTensor) and source.format in formats and source.decode:
        return next(source.parts[name].values for name in names if name in source.parts)
    return None


def aligned(needed: Step, old: Step, label: str) -> Step:
    """The least scale that is large enough and a power of two times the old one. Floats keep their grid under it."""

    def align(needed: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        scale = old * (needed.double() / old * (1 - 1e-6)).log2().ceil().exp2().float()
        return scale if TINY <= float(scale) < math.inf else needed

    return Whole(align, [needed, old], 1, label)
