"""Choosing a code for each value. A rounding sees only values and a `Grid`, so each one serves every format."""

import torch

from ...engine import Step
from ..casts import Round
from ..scales import TensorScale
from .carrying import CarriedCodes, Correlations
from .grids import Grid, NumberGrid
from .nearest import NearestCodes, NearestFloats
from .neighbours import ROUNDINGS, NeighbourCodes, Rounding

__all__ = ["ROUNDINGS", "Correlations", "Rounding", "choose_codes", "rounded_to"]


def choose_codes(
    values: Step,
    unedited: Step | None,
    grid: Grid,
    scales: Step,
    rounding: Rounding,
    dtype: torch.dtype,
    inputs: Correlations | None = None,
) -> Step:
    """One code for each value. `unedited` has the values before a LoRA or merge, if they were quantized then."""
    if unedited is None and rounding.mode != "stochastic":
        if inputs and rounding.mode == "auto":
            return CarriedCodes(values, grid, scales, rounding, dtype, inputs)
        if scales.numel > 1:
            return NearestCodes(values, grid, scales, rounding.label, dtype)
        if isinstance(scales, TensorScale) and dtype.is_floating_point and grid == NumberGrid.within(dtype):
            return NearestFloats(values, scales, dtype, rounding.label)
    return NeighbourCodes(values, unedited, grid, rounding, scales, dtype)


def rounded_to(dtype: torch.dtype, values: Step, unedited: Step | None, rounding: Rounding) -> Step:
    """The values in a plain float type, which has no scales."""
    if dtype.itemsize <= 2 and (unedited is not None or rounding.mode == "stochastic"):
        values = NeighbourCodes(values, unedited, NumberGrid.of(dtype), rounding)
    return Round(values, dtype, rounding.label)
