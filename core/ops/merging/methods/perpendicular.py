"""Only the part of B's change that does not lie along A's."""

import torch

from .geometry import inner
from .method import Method


def overlap(own: torch.Tensor, change: torch.Tensor) -> torch.Tensor:
    length = inner(own, own)
    return torch.tensor(inner(own, change) / length if length else 0.0)


def perpendicular(own: torch.Tensor, change: torch.Tensor, along: torch.Tensor) -> torch.Tensor:
    return change - along * own


PERPENDICULAR = Method("perpendicular", perpendicular, is_elementwise=True, statistics=overlap, takes_differences=True)
