"""int8 codes with a scale for each row."""

from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Scales
from ..steps.grids import INT8_GRID, Grid
from ..steps.neighbours import Rounding
from ..steps.snapping import Snap
from .codec import Codec
from .names import SCALE, TAG_FORMATS
from .scaled import recognise_scaled, times_scales
from .scales import TINY, narrowest, peaks, scales_of, source_of


def row_scales(values: Step, rows: int, old: Step | None, least: float, label: str, grid: Grid = INT8_GRID) -> Step:
    """A row keeps its old scale while its peak would lose half a code at most, and leave a tenth of them unused."""

    def choose(runs: torch.Tensor, *old: torch.Tensor) -> torch.Tensor:
        needed = (peaks(runs) / grid.limit).clamp(min=least)
        if not old:
            return needed
        drift = needed / old[0]
        return torch.where((drift >= 0.9) & (drift <= 1 + 0.5 / grid.limit), old[0], needed)

    if old and old.numel == rows:
        return Scales(choose, [values, old], rows, label)
    return Scales(choose, [values], rows, label, [old] if old else [])


def int8_codes(values: Step, unedited: Step | None, scales: Step, rounding: Rounding, grid: Grid = INT8_GRID) -> Step:
    def nearest(rows: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return (rows / scales).round_().clamp_(-grid.limit, grid.limit)

    if unedited or rounding.mode == "stochastic":
        return Snap(values, unedited, grid, rounding, scales, torch.int8)
    return Blockwise(nearest, [values, scales], scales.numel, values.numel // scales.numel, rounding.label, torch.int8)


def int8_layer(shape: tuple[int, ...], codes: Step, scales: Step) -> QuantizedTensor:
    return QuantizedTensor(
        shape,
        "int8_per_row",
        PlainTensor(shape, INT8, codes),
        {SCALE: PlainTensor((shape[0], 1), FP32, scales)},
        {"format": TAG_FORMATS[INT8]},
        partial(times_scales, tile=(1, shape[1])),
    )


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    if own := scales_of(tensor, ("int8_per_row",)):  # only its spelling changes
        return int8_layer(tensor.shape, tensor.data_steps[""], own)
    old = scales_of(source_of(tensor, rounding), ("int8_per_row", "int8_scaled"))
    scales = row_scales(narrowest(tensor), tensor.shape[0], old, TINY, rounding.label)
    return int8_layer(tensor.shape, int8_codes(tensor.values, tensor.unedited, scales, rounding), scales)


CODEC = Codec("int8_per_row", encode, recognise_scaled)
