"""The values that a narrow type can hold."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]  # always fp32
_EXPONENT_BITS = np.uint32(0x7F800000)


@dataclass(frozen=True)
class Grid:
    relative_spacing: float  # between neighbours, as a share of the power of two below them
    least_spacing: float
    limit: float = math.inf

    @classmethod
    def of(cls, dtype: torch.dtype, limit: float = math.inf) -> "Grid":
        info = torch.finfo(dtype)
        return cls(info.eps, info.eps * info.tiny, limit)

    def spacing(self, values: Floats) -> Floats:
        """The gap between the two neighbours of each value. It is a power of two, so dividing by it is exact."""
        powers: Floats = (values.view(np.uint32) & _EXPONENT_BITS).view(np.float32)
        powers *= np.float32(self.relative_spacing)
        return np.maximum(powers, np.float32(self.least_spacing), out=powers)


INT8_GRID = Grid(0, 1, 127)
INT4_GRID = Grid(0, 1, 7)
E2M1_GRID = Grid(0.5, 0.5, 6)
E4M3_GRID = Grid.of(torch.float8_e4m3fn, 448)
