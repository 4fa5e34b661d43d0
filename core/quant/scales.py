"""Choosing scales, and keeping those of a model that was quantized before."""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from ..engine import Step
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Whole
from ..steps.grids import Floats
from ..steps.neighbours import Rounding
from .names import SCALE_NAMES

TINY = torch.finfo(torch.float32).tiny
_SMALL_EDIT = 0.2  # of a step


def narrowest(tensor: LazyTensor) -> Step:
    """What a scale is found from is held for the pass that follows, and the stored form is smaller than the values."""
    return tensor.data if isinstance(tensor, PlainTensor) and 16 <= tensor.dtype.bits <= 32 else tensor.values


def peaks(runs: torch.Tensor) -> torch.Tensor:
    """The largest magnitude in each row, as a column."""
    return torch.maximum(-runs.amin(1, keepdim=True), runs.amax(1, keepdim=True)).float().abs()


def source_of(tensor: LazyTensor, rounding: Rounding) -> LazyTensor | None:
    """The narrow tensor whose grid is worth keeping: a value that stays on it is not rounded a second time."""
    return None if rounding.mode == "nearest" else tensor.narrow_source


def keeps_its_grid(edits: Floats, steps: Floats) -> NDArray[np.bool_]:
    """For each row: whether its edit is so small that a grid fitted anew would only add its own error."""
    is_small: NDArray[np.bool_] = np.square(edits).mean(1) <= _SMALL_EDIT**2 * np.square(steps).mean(1)
    return is_small


def scales_of(
    source: LazyTensor | None, encodings: tuple[str, ...], names: tuple[str, ...] = SCALE_NAMES
) -> Step | None:
    if isinstance(source, QuantizedTensor) and source.encoding in encodings and source.decode:
        return next(source.parts[name].values for name in names if name in source.parts)
    return None


def aligned(needed: Step, old: Step, label: str) -> Step:
    """The least scale that is large enough and a power of two times the old one. Floats keep their grid under it."""

    def align(needed: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
        scale = old * (needed.double() / old * (1 - 1e-6)).log2().ceil().exp2().float()
        return scale if TINY <= float(scale) < math.inf else needed

    return Whole(align, [needed, old], 1, label)
