"""Lengths and angles of flat tensors. Summed in fp64, piece by piece, so that they neither drift nor overflow."""

import math

import torch

from ....engine import CHUNK


def inner(a: torch.Tensor, b: torch.Tensor) -> float:
    return math.fsum(float(x.double() @ y.double()) for x, y in zip(a.split(CHUNK), b.split(CHUNK), strict=True))


def cosine(a: torch.Tensor, b: torch.Tensor, if_zero: float) -> float:
    lengths = math.sqrt(inner(a, a) * inner(b, b))
    return max(-1.0, min(1.0, inner(a, b) / lengths)) if lengths else if_zero


def total_magnitude(a: torch.Tensor) -> float:
    return math.fsum(float(piece.abs().sum(dtype=torch.float64)) for piece in a.split(CHUNK))
