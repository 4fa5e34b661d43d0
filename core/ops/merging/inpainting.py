"""An inpainting model's first layer has extra input channels. Only the shared ones are merged."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ...steps.functions import Whole
from ...tensor import LazyTensor

_CHANNELS = {4, 8, 9}  # a latent; with an image's latent; with a mask as well


def differ_in_channels(one: Sequence[int], other: Sequence[int]) -> bool:
    alike = len(one) == len(other) == 4 and one[0] == other[0] and one[2:] == other[2:]
    return alike and one[1] != other[1] and {one[1], other[1]} <= _CHANNELS


def on_shared_channels(
    tensors: Sequence[LazyTensor | None], merge: Callable[[list[LazyTensor | None]], LazyTensor], label: str
) -> LazyTensor:
    """The first's other channels stay as they are. An 8- and a 9-channel model share only the latent's four."""
    first = next(tensor for tensor in tensors if tensor)
    shared = min(_CHANNELS)
    merged = merge([tensor and _narrowed(tensor, shared, label) for tensor in tensors])

    def put_back(out: torch.Tensor, original: torch.Tensor, new: torch.Tensor) -> None:
        out.copy_(original).view(first.shape)[:, :shared] = new.view(merged.shape)

    return first.with_values(Whole(put_back, [first.values, merged.values], first.numel, label))


def _narrowed(tensor: LazyTensor, channels: int, label: str) -> LazyTensor:
    shape = (tensor.shape[0], channels, *tensor.shape[2:])

    def narrow(out: torch.Tensor, values: torch.Tensor) -> None:
        out.view(shape).copy_(values.view(tensor.shape)[:, :channels])

    values = Whole(narrow, [tensor.values], tensor.numel // tensor.shape[1] * channels, label)
    return replace(tensor.with_values(values), shape=shape)
