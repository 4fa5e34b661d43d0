"""Along the arc between two tensors (Shoemake, 1985)."""

import math

import torch

from .geometry import cosine
from .method import Method

_PARALLEL = 0.9995  # beyond this cosine the arc is a line, or has no one direction


def arc_shares(a: torch.Tensor, b: torch.Tensor, share: float) -> torch.Tensor:
    closeness = cosine(a, b, if_zero=1.0)
    if abs(closeness) > _PARALLEL:
        return torch.tensor([1 - share, share])
    angle = math.acos(closeness)
    return torch.tensor([math.sin((1 - share) * angle), math.sin(share * angle)]) / math.sin(angle)


def slerp(a: torch.Tensor, b: torch.Tensor, shares: torch.Tensor, share: float) -> torch.Tensor:
    return shares[0] * a + shares[1] * b


SLERP = Method("slerp", slerp, ("share",), is_elementwise=True, statistics=arc_shares, statistics_size=2)
