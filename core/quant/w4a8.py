"""4-bit codes for the 16 levels of a codebook, after a rotation. The layout is comfy-kitchen's."""

import torch

from ..engine import Step
from ..engine.bits import Floats
from ..model.dtypes import E4M3
from ..model.tensor import PlainTensor
from ..steps.functions import Blockwise
from ..steps.rounding.grids import E4M3_GRID, INT8_GRID, SECTION, Grid, Section, divided
from .grouped import GroupedInt8, int8_levels
from .w4a4 import in_nibbles

# The best levels for runs of 16 Gaussian values over their peak, by Lloyd's method. The rotation makes them Gaussian.
_UPPER_LEVELS = (0.052, 0.156, 0.264, 0.378, 0.502, 0.639, 0.795, 0.981)
_HEADROOM = 1.07  # for a scale that fp8 rounds down
_PEAK_SHARES = (1.0, 0.92, 1.08)  # where a run's search starts


class W4A8(GroupedInt8):
    name = "asym_w4a8_int8"
    aliases = ("w4a8", "w4a8_int8")
    bits = 4
    levels = (*(-level for level in reversed(_UPPER_LEVELS)), *_UPPER_LEVELS)

    def fitted(self, runs: torch.Tensor, codebook: torch.Tensor, covers_peaks: bool) -> torch.Tensor:
        """Each run's scale is fitted by least squares from a few starts, and the best is kept."""
        rows, runs = len(runs), runs.flatten(0, 1)
        ties = (codebook[1:] + codebook[:-1]) / 2
        peaks = runs.abs().amax(1, keepdim=True).clamp(min=1e-8)
        tries, gains = [], []
        for share in _PEAK_SHARES:
            levels = codebook[torch.bucketize(runs / (peaks * share), ties)]
            products = (runs * levels).sum(1)
            tries.append(products / levels.square().sum(1).clamp(min=1e-8))
            gains.append(tries[-1] * products)
        best = torch.stack(tries, 1).gather(1, torch.stack(gains, 1).argmax(1, keepdim=True)).view(rows, -1)
        if covers_peaks:
            best = peaks.view_as(best) * _HEADROOM / codebook.abs().max()
        row_scales = (best.amax(1, keepdim=True) * codebook.abs().max() / INT8_GRID.limit).clamp(min=1e-12)
        return torch.cat([(best / row_scales).clamp(0, E4M3_GRID.limit).to(E4M3.carrier).float(), row_scales], 1)

    def grid(self, scales: Step, codebook: Step, shape: tuple[int, ...], is_searched: bool) -> tuple[Grid, Step]:
        def levels(rows: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
            return int8_levels(codebook, rows[:, :-1, None]).mul_(rows[:, -1:, None])

        size = shape[1] // self.run * len(self.levels)
        return _LevelGrid(shape[1], is_searched), Blockwise(
            levels, [scales], shape[0], size, scales.origin, whole=[codebook]
        )

    def packed(self, shape: tuple[int, ...], codes: Step) -> PlainTensor:
        return in_nibbles(shape, codes)


class _LevelGrid(Grid):
    """A run's scales are the values of all its codes, in rising order."""

    scales_per_run = len(W4A8.levels)
    seed = W4A8.name

    def __init__(self, columns: int, is_searched: bool) -> None:
        self.section_size = max(1, SECTION // columns) * columns
        self.is_searched = is_searched

    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        levels = torch.from_numpy(scales)
        below = torch.searchsorted(levels, torch.from_numpy(values)).sub_(1).clamp_(0, self.scales_per_run - 2)
        low, high = (levels.gather(1, it).view(-1).numpy() for it in (below, below + 1))
        flat, numbers, steps = values.ravel(), below.view(-1).float().numpy(), high - low
        places = numbers + divided(flat - low, steps).clip(0, 1)
        return Section(flat, unedited, places, steps, low - numbers * steps, is_searched=self.is_searched)
