"""An inpainting model's first layer has extra input channels. Only the shared ones are merged."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...model.tensor import LazyTensor
from ...steps.functions import Whole

_LATENT = 4
_CHANNELS = {_LATENT, 8, 9}  # a latent; with an image's latent; with a mask as well


def differ_in_channels(one: Sequence[int], other: Sequence[int]) -> bool:
    alike = len(one) == len(other) == 4 and one[0] == other[0] and one[2:] == other[2:]
    return alike and one[1] != other[1] and {one[1], other[1]} <= _CHANNELS


def on_shared_channels(
    first: LazyTensor,
    others: Sequence[LazyTensor | None],
    merge: Callable[[LazyTensor, list[LazyTensor | None]], LazyTensor],
    label: str,
) -> LazyTensor:
    """Merge the latent's four input channels, which all variants share, and keep the first model's others."""
    merged = merge(_latent_channels(first, label), [tensor and _latent_channels(tensor, label) for tensor in others])

    def put_back(original: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        return torch.cat([new.view(merged.shape), original.view(first.shape)[:, _LATENT:]], dim=1)

    return first.with_values(Whole(put_back, [first.values, merged.values], first.numel, label))


def _latent_channels(tensor: LazyTensor, label: str) -> LazyTensor:
    shape = (tensor.shape[0], _LATENT, *tensor.shape[2:])
    values = Whole(lambda flat: flat.view(tensor.shape)[:, :_LATENT], [tensor.values], math.prod(shape), label)
    return replace(tensor.with_values(values), shape=shape)
