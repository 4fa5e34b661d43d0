"""Spherical linear interpolation, along the arc between two tensors (Shoemake, 1985)."""

import math

import torch

from .method import Method, Products

_PARALLEL = 0.9995  # beyond this cosine the arc is a line, or has no one direction


def arc_shares(products: Products, share: float) -> torch.Tensor:
    lengths = math.sqrt(products[0][0] * products[1][1])
    cosine = products[0][1] / lengths if lengths else 1.0
    if abs(cosine) > _PARALLEL:
        return torch.tensor([1 - share, share])
    angle = math.acos(cosine)
    return torch.tensor([math.sin((1 - share) * angle), math.sin(share * angle)]) / math.sin(angle)


def slerp(a: torch.Tensor, b: torch.Tensor, shares: torch.Tensor, share: float) -> torch.Tensor:
    return shares[0] * a + shares[1] * b


SLERP = Method("slerp", slerp, ("share",), is_elementwise=True, statistics=arc_shares, statistics_size=2)
