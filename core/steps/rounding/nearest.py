"""Rounding to the nearest code. No value has a say in another's, so any range can be rounded alone."""

from collections.abc import Sequence

import torch

from ...engine import CHUNK, Step, Workspace
from ..casts import count_flushed, finite_peak
from ..functions import Sectioned
from .grids import Grid


class NearestCodes(Sectioned):
    temporaries = 4

    def __init__(self, values: Step, grid: Grid, scales: Step, origin: str, dtype: torch.dtype) -> None:
        def nearest(first: int, work: Workspace, runs: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            finite_peak(runs.view(-1), values.origin, work)
            return torch.from_numpy(grid.nearest(runs.numpy(), scales.numpy()))

        runs = scales.numel // grid.scales_per_run
        run = values.numel // runs
        super().__init__(nearest, [values, scales], runs, run, origin, dtype, max(1, CHUNK // run))


class NearestFloats(Step):
    """The commonest case, by torch's own cast: values over their `TensorScale`, to a float type."""

    hides_non_finite = False
    stops_non_finite = True  # by way of its scale

    def __init__(self, values: Step, scale: Step, dtype: torch.dtype, origin: str) -> None:
        super().__init__(values.numel, dtype, origin, [values], [scale])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        # The quotient can pass the limit by one rounding error, which is no loss to report.
        limit = torch.finfo(self.dtype).max
        quotients = torch.div(*given, out=work.scratch(out.numel())).clamp_(-limit, limit)
        count_flushed(quotients, out.copy_(quotients), self.origin, work)
