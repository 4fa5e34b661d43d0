"""fp8 codes with a power of two for each run of 32. The bytes are comfy-kitchen's."""

import math

import torch

from ..engine import Step
from ..model.dtypes import E4M3
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise
from ..steps.grids import E4M3_GRID
from ..steps.neighbours import Rounding
from ..steps.rounding import widened
from ..steps.snapping import Snap
from .codec import Codec, StoredLayer
from .names import CODES, SCALE
from .scales import narrowest, peaks
from .tiles import tiled, tiled_size, times_run_scales, untiled

_RUN = 32


def _powers_of_two(exponents: Step) -> Step:
    def power(codes: torch.Tensor) -> torch.Tensor:
        return (codes.int() << 23).view(torch.float32)

    return Blockwise(power, [exponents], exponents.numel, 1, exponents.origin)


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    def exponents_for(runs: torch.Tensor) -> torch.Tensor:
        needed = (peaks(runs) / E4M3_GRID.limit).clamp(min=2.0**-127)
        return (needed.log2().ceil() + 127).nan_to_num(0).clamp(0, 254)

    # As bytes, because the host's reader for dynamic VRAM does not know e8m0.
    exponents = Blockwise(exponents_for, [narrowest(tensor)], tensor.numel // _RUN, 1, rounding.label, torch.uint8)
    codes = Snap(tensor.values, tensor.unedited, E4M3_GRID, rounding, _powers_of_two(exponents), E4M3.carrier)
    parts = {SCALE: tiled(exponents, tensor.shape[0])}
    return QuantizedTensor(
        tensor.shape, "mxfp8", PlainTensor(tensor.shape, E4M3, codes), parts, {"format": "mxfp8"}, decode
    )


def decode(tensor: QuantizedTensor) -> Step:
    return times_run_scales(widened(tensor.codes.data), _powers_of_two(untiled(tensor, _RUN)))


def recognise(stored: StoredLayer) -> QuantizedTensor | None:
    shape = stored.codes.shape
    if stored.fields.get("format") != CODEC.name or not CODEC.fits(shape):
        return None
    is_sound = stored.has_sizes({CODES: (8, math.prod(shape)), SCALE: (8, tiled_size(shape, _RUN))})
    return stored.read_as(CODEC.name, shape, decode) if is_sound else None


CODEC = Codec("mxfp8", encode, recognise, multiples=(32, 32))
