"""Samples a few values while a file is loaded, since only values can tell codes from real weights."""

from collections.abc import Mapping

import torch

from ...engine import Step, read_whole, run_steps
from ...engine.bits import peak
from ...model.dtypes import E4M3, E5M2
from ...model.tensor import LazyTensor, PlainTensor
from ...steps.pieces import Pieces

_STRIPS, _STRIP_VALUES = 4, 1024


def read_samples(tensors: Mapping[str, LazyTensor]) -> dict[str, torch.Tensor]:
    """A few evenly spaced strips of each tensor, in fp32."""
    strips = read_whole({key: _strips(_numbers(it)) for key, it in tensors.items() if it.numel})
    return {key: _finite(strips[key]) if key in strips else torch.zeros(1) for key in tensors}


def read_peak(tensor: LazyTensor) -> float:
    """The largest magnitude in a whole tensor."""
    peaks, step = [0.0], _numbers(tensor)
    run_steps({step.origin: step}, lambda key, start, chunk: peaks.append(peak(_finite(chunk))), workers=1)
    return max(peaks)


def is_on_a_grid(values: torch.Tensor) -> bool:
    """True if an 8-bit type holds all the values exactly."""
    roundings = (values.round().clamp(-128, 255), values.to(E4M3.carrier), values.to(E5M2.carrier))
    return any(torch.equal(it.float(), values) for it in roundings)


def _numbers(tensor: LazyTensor) -> Step:
    return tensor.data if isinstance(tensor, PlainTensor) else tensor.values


def _strips(step: Step) -> Step:
    if (stride := step.numel // _STRIPS) <= _STRIP_VALUES:
        return step
    return Pieces([(step, n * stride, n * stride + _STRIP_VALUES) for n in range(_STRIPS)], step.origin)


def _finite(chunk: torch.Tensor) -> torch.Tensor:
    """Copy a chunk with NaN and inf as zeros. The run that meets them reports them."""
    return chunk.float().nan_to_num(0, 0, 0)
