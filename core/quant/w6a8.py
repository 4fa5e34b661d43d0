"""6-bit integers after a rotation, with the two scales of `w4a8.py`. The layout is comfy-kitchen's."""

import numpy as np
import torch

from ..engine import Step
from ..engine.bits import Floats
from ..model.dtypes import E4M3, INT8
from ..model.tensor import PlainTensor
from ..steps.functions import Blockwise
from ..steps.rounding.grids import E4M3_GRID, INT8_GRID, Grid, Section, divided
from .grouped import GroupedInt8, int8_levels
from .scales import peaks

_LIMIT, _ZERO = 31, 32  # codes run from -31 to 31, and are stored from 1 to 63
_TRIED = (-1, 0, 1, 2)  # the fp8 scales that are tried, counted from the nearest to a run's peak over the limit


class W6A8(GroupedInt8):
    name = "w6a8_int8"
    aliases = ("w6a8",)
    bits = 6
    is_newer = True

    def fitted(self, runs: torch.Tensor, codebook: torch.Tensor, covers_peaks: bool) -> torch.Tensor:
        """A code's value is rounded to int8, so the levels are uneven, and each scale is judged by its true error."""
        run_peaks = peaks(runs.flatten(0, 1)).view(len(runs), -1, 1)
        row_scales = (run_peaks.amax(1, keepdim=True) / INT8_GRID.limit).clamp(min=1e-12)
        targets = runs / row_scales
        nearest = (run_peaks / row_scales / _LIMIT).clamp(1, E4M3_GRID.limit).to(E4M3.carrier).view(torch.uint8)
        tries = [(nearest + it % 256).view(E4M3.carrier).float() for it in ((1,) if covers_peaks else _TRIED)]
        errors = [
            int8_levels((targets / it).round_().clamp_(-_LIMIT, _LIMIT), it).sub_(targets).square_().sum(2)
            for it in tries
        ]
        best = torch.cat(tries, 2).gather(2, torch.stack(errors, 2).argmin(2, keepdim=True))
        return torch.cat([best, row_scales], 1)[..., 0]

    def grid(self, scales: Step, codebook: Step, shape: tuple[int, ...], is_searched: bool) -> tuple[Grid, Step]:
        def pairs(rows: torch.Tensor) -> torch.Tensor:
            return torch.stack([rows[:, :-1], rows[:, -1:].expand_as(rows[:, :-1])], 2)

        return _SixBitGrid(is_searched), Blockwise(pairs, [scales], shape[0], 2 * shape[1] // self.run, scales.origin)

    def packed(self, shape: tuple[int, ...], codes: Step) -> PlainTensor:
        def planes(rows: torch.Tensor) -> torch.Tensor:
            unsigned = (rows + _ZERO).view(torch.uint8)
            low, high = unsigned & 15, unsigned >> 4
            nibbles = low[:, 0::2] | low[:, 1::2] << 4
            top_bits = high[:, 0::4] | high[:, 1::4] << 2 | high[:, 2::4] << 4 | high[:, 3::4] << 6
            return torch.cat([nibbles, top_bits], 1).view(torch.int8)

        width = shape[1] * 3 // 4
        return PlainTensor(
            (shape[0], width), INT8, Blockwise(planes, [codes], shape[0], width, codes.origin, torch.int8)
        )


class _SixBitGrid(Grid):
    """A run's scales are its own and its row's."""

    scales_per_run = 2
    seed = W6A8.name

    def __init__(self, is_searched: bool) -> None:
        self.is_searched = is_searched

    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        def level(numbers: Floats) -> Floats:
            levels: Floats = np.rint(numbers * run_scales).clip(-INT8_GRID.limit, INT8_GRID.limit) * row_scales
            return levels

        run_scales, row_scales = (np.repeat(it, values.shape[1]) for it in scales.T)
        flat = values.ravel()
        below = np.floor(divided(flat, run_scales * row_scales))
        below -= flat < level(below)  # rounding has moved the levels a little
        below += flat >= level(below + 1)
        below = below.clip(-_LIMIT, _LIMIT - 1)
        low = level(below)
        steps = level(below + 1) - low
        places = below + divided(flat - low, steps).clip(0, 1)
        return Section(flat, unedited, places, steps, low - below * steps, is_searched=self.is_searched)
