"""Model Stock (arXiv:2403.19522): the mean delta, scaled down the less the deltas agree."""

import math
from collections.abc import Sequence
from itertools import combinations

import torch

from .linear import add_up
from .method import Method, Products

_TINY = 1e-6


def interpolation_ratio(products: Products, weights: Sequence[float]) -> torch.Tensor:
    count = len(products)
    lengths = [math.sqrt(products[it][it]) for it in range(count)]
    cosines = [products[a][b] / max(lengths[a] * lengths[b], _TINY) for a, b in combinations(range(count), 2)]
    agreement = sum(cosines) / len(cosines) if cosines else 1.0
    divisor = 1 + (count - 1) * agreement
    return torch.tensor(count * agreement / divisor if abs(divisor) >= _TINY else 0.0)


def model_stock(*tensors: torch.Tensor, weights: Sequence[float]) -> torch.Tensor:
    *deltas, ratio = tensors
    return add_up(*deltas, weights=[weight / math.fsum(weights) for weight in weights]) * ratio


MODEL_STOCK = Method(
    "model_stock",
    model_stock,
    ("weights",),
    is_elementwise=True,
    statistics=interpolation_ratio,
    least_models=2,
    averages=True,
    needs_positive_total=True,
)
