"""Weighted sums: linear interpolation, task arithmetic (arXiv:2212.04089) and DARE (arXiv:2311.03099)."""

from collections.abc import Sequence

import torch

from .method import Method
from .sparsifiers import at_random


def interpolate(a: torch.Tensor, b: torch.Tensor, share: float) -> torch.Tensor:
    return (1 - share) * a + share * b


def b_minus_c(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    return b - c


def add_up(*deltas: torch.Tensor, weights: Sequence[float]) -> torch.Tensor:
    first, *others = (delta * weight for delta, weight in zip(deltas, weights, strict=True))
    return sum(others, first)


LINEAR = Method("linear", interpolate, ("share",), is_linear=True)
ADD = Method("add", b_minus_c, is_linear=True)
TASK_ARITHMETIC = Method("task_arithmetic", add_up, ("weights",), is_linear=True)
DARE = Method("dare", add_up, ("weights",), is_linear=True, sparsifier=at_random)
