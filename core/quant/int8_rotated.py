"""int8 by rows, after a Hadamard rotation of each group of columns. The bytes are comfy-kitchen's."""

import math

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.rounding.grids import INT8_GRID
from .format import Fit, Format, Weights
from .names import CODES, SCALE, TAG_FORMATS
from .rotation import GROUP, rotated
from .scaled import times_scales
from .scales import row_scales
from .stored import StoredLayer


class Int8Rotated(Format):
    name = "int8_rotated"
    multiples = (1, GROUP)
    is_rotated = True

    def fit(self, weights: Weights) -> Fit:
        return Fit(INT8_GRID, row_scales(weights, INT8_GRID.limit, (self.name,), least=1e-30))

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        parts = {SCALE: PlainTensor((shape[0], 1), FP32, fit.scales)}
        tag = {"format": TAG_FORMATS[INT8], "convrot": True, "convrot_groupsize": GROUP}
        return QuantizedTensor(shape, self.name, PlainTensor(shape, INT8, codes), parts, tag, _decode)

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        fields, shape = stored.fields, stored.codes.shape
        is_rotated = fields.get("convrot") and fields.get("convrot_groupsize", GROUP) == GROUP
        if not (is_rotated and fields.get("format") == TAG_FORMATS[INT8] and stored.codes.dtype is INT8):
            return None
        is_sound = self.fits(shape) and stored.has_sizes({CODES: (8, math.prod(shape)), SCALE: (32, shape[0])})
        return stored.read_as(self.name, shape, _decode if is_sound else None)


def _decode(tensor: QuantizedTensor) -> Step:
    return rotated(times_scales(tensor, tile=(1, tensor.shape[1])))
