"""SuperMerger's train difference: adds less of B - C where A has already moved towards B."""

import torch

from .method import Method


def train_difference(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
    remaining, change = (b - a).abs(), b - c
    return change * (1.8 * (remaining / (remaining + change.abs())).nan_to_num(0))


TRAIN_DIFFERENCE = Method("train_difference", train_difference, is_elementwise=True)
