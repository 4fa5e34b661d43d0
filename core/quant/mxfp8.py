"""fp8 codes with a power of two for each run of 32. The bytes are comfy-kitchen's."""

import math

import torch

from ..engine import Step
from ..model.dtypes import E4M3
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.casts import widened
from ..steps.functions import Blockwise
from ..steps.rounding.grids import E4M3_GRID
from .format import Fit, Format, Weights
from .inputs import TO_MXFP8
from .names import CODES, SCALE
from .scales import peaks
from .stored import StoredLayer
from .tiles import tiled, tiled_size, times_run_scales, untiled

_RUN = 32


class MxFp8(Format):
    name = "mxfp8"
    code_dtype = E4M3.carrier
    multiples = (32, 32)
    input_rounding = TO_MXFP8

    def fit(self, weights: Weights) -> Fit:
        def exponents_for(runs: torch.Tensor) -> torch.Tensor:
            needed = (peaks(runs) / E4M3_GRID.limit).clamp(min=2.0**-127)
            return (needed.log2().ceil() + 127).nan_to_num(0).clamp(0, 254)

        # As bytes, because the host's reader for dynamic VRAM does not know e8m0.
        runs = weights.values.numel // _RUN
        exponents = Blockwise(exponents_for, [weights.compact], runs, 1, weights.rounding.label, torch.uint8)
        return Fit(E4M3_GRID, _powers_of_two(exponents), {SCALE: tiled(exponents, weights.tensor.rows)})

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        stored = PlainTensor(shape, E4M3, codes)
        return QuantizedTensor(shape, self.name, stored, fit.parts, {"format": self.name}, _decode)

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        shape = stored.codes.shape
        if stored.fields.get("format") != self.name or not self.fits(shape):
            return None
        is_sound = stored.has_sizes({CODES: (8, math.prod(shape)), SCALE: (8, tiled_size(shape, _RUN))})
        return stored.read_as(self.name, shape, _decode) if is_sound else None


def _decode(tensor: QuantizedTensor) -> Step:
    return times_run_scales(widened(tensor.codes.data), _powers_of_two(untiled(tensor, _RUN)))


def _powers_of_two(exponents: Step) -> Step:
    def power(codes: torch.Tensor) -> torch.Tensor:
        return (codes.int() << 23).view(torch.float32)

    return Blockwise(power, [exponents], exponents.numel, 1, exponents.origin)
