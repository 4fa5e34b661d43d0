"""Adds only the part of B - C that is perpendicular to A - C, as in sd-mecha."""

import torch

from .method import Method, Products


def overlap(products: Products) -> torch.Tensor:
    length, shared = products[0]
    return torch.tensor(shared / length if length else 0.0)


def perpendicular(own: torch.Tensor, change: torch.Tensor, along: torch.Tensor) -> torch.Tensor:
    return change - along * own


PERPENDICULAR = Method("perpendicular", perpendicular, is_elementwise=True, statistics=overlap, takes_differences=True)
