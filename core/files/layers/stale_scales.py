"""Scales that outlived their codes.

A trainer or a merger may turn a quantized model into real weights, and save the old scales and tags with them. A
converter may widen or repack the codes, and leave them codes. The keys are the same either way, so the values decide.
"""

import math
from collections.abc import Collection, Mapping

import torch

from ...engine.bits import peak
from ...model.tensor import LazyTensor, PlainTensor
from ...quant.names import CODES, INPUT_SCALE, LEGACY_PARTS, SCALE_NAMES, TAG, TENSOR_SCALE
from .samples import is_on_a_grid, read_peak, read_samples

Members = Mapping[str, PlainTensor]

_OF_FOUR_BITS = (TENSOR_SCALE, "weight_s_rel", "weight_s_channel", "weight_codebook")
LEFTOVERS = {TAG, INPUT_SCALE, LEGACY_PARTS[INPUT_SCALE], *SCALE_NAMES, *_OF_FOUR_BITS}
_LIMIT = 448  # where a scale puts a layer's largest code in e4m3. int8's 127 is near enough
_LARGE = 16  # the codes of a layer always reach this, and real weights seldom


def find_stale(layers: Mapping[str, Members], declared: Collection[str]) -> list[str]:
    """The layers whose weight is real. `declared` are those that a tag, the header or a marker calls quantized."""
    weights = {layer: it[CODES] for layer, it in layers.items() if _may_be_real(it, layer in declared)}
    stale = []
    for layer, sample in read_samples(weights).items():
        weight, scale = weights[layer], _scale_of(layers[layer])
        if weight.dtype.bits == 8:
            is_stale = scale is not None and _is_plain_fp8(weight, sample, scale)
        else:
            is_stale = not _holds_codes(weight, sample, scale, layer in declared)
        if is_stale:
            stale.append(layer)
    return stale


def _may_be_real(members: Members, is_declared: bool) -> bool:
    weight = members.get(CODES)
    if weight is None or not weight.dtype.is_real or members.keys() - LEFTOVERS != {CODES}:
        return False
    return weight.dtype.bits > 8 or not is_declared


def _scale_of(members: Members) -> LazyTensor | None:
    """The layer's scale, or None unless its weight would simply be its codes times that scale."""
    scale = next((members[name] for name in SCALE_NAMES if name in members), None)
    is_simple = scale and scale.dtype.is_real and scale.dtype.bits > 8 and members.keys().isdisjoint(_OF_FOUR_BITS)
    return scale if is_simple else None


def _is_plain_fp8(weight: LazyTensor, sample: torch.Tensor, scale: LazyTensor) -> bool:
    """True if fp8 beside a scale is real weights: far too small for codes, and of the size that the scale implies."""
    if not 0 < peak(sample) < 1:
        return False
    largest, expected = read_peak(weight), _LIMIT * read_peak(scale)
    return largest < _LARGE and expected / 2 < largest < 2 * expected


def _holds_codes(weight: LazyTensor, sample: torch.Tensor, scale: LazyTensor | None, is_declared: bool) -> bool:
    factor, largest = read_peak(scale) if scale else 0, peak(sample)
    if scale and scale.numel == 1 and factor == 1:
        return False
    if is_declared and factor > 1 / 8 and read_peak(weight) < 64 * factor:
        return True  # no quantizer made so large a scale for these values, and ComfyUI applies it
    if 0 < largest < 1:
        return False
    if largest > 1 and is_on_a_grid(sample):
        return True
    # Codes that were packed into GGUF's blocks, or averaged, have left their grid. They still reach their type's
    # limit, where real weights reach the limit times the scale.
    if (largest := read_peak(weight)) < _LARGE:
        return False
    return not factor or abs(math.log(largest / _LIMIT)) < abs(math.log(largest / _LIMIT / factor))
