"""int8 by rows, after a Hadamard rotation of each group of columns. The bytes are comfy-kitchen's."""

from functools import partial

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.rounding.grids import INT8_GRID
from .format import Fit, Weights
from .names import SCALE, TAG_FORMATS
from .rotation import GROUP_FIELD, RotatedFormat, group_of, rotated
from .scaled import times_scales
from .scales import row_scales
from .stored import StoredLayer


class Int8Rotated(RotatedFormat):
    name = "int8_rotated"
    aliases = ("int8", "int8_convrot", "convrot_int8")

    def fit(self, weights: Weights) -> Fit:
        return Fit(INT8_GRID, row_scales(weights, INT8_GRID.limit, (self.name,), least=1e-30))

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        parts = {SCALE: PlainTensor((shape[0], 1), FP32, fit.scales)}
        tag = {"format": TAG_FORMATS[INT8], "convrot": True, GROUP_FIELD: self.group}
        stored = PlainTensor(shape, INT8, codes)
        return QuantizedTensor(shape, self.name, stored, parts, tag, partial(_decode, self.group))

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        fields, shape = stored.fields, stored.codes.shape
        if not (fields.get("convrot") and fields.get("format") == TAG_FORMATS[INT8] and stored.codes.dtype is INT8):
            return None
        if len(shape) != 2 or not (group := group_of(fields, shape[1])):
            return None
        scale = stored.parts.get(SCALE)
        is_sound = scale and scale.dtype.is_real and scale.numel in (1, shape[0]) and stored.has_only(SCALE)
        return stored.read_as(self.name, shape, partial(_decode, group) if is_sound else None)


def _decode(group: int, tensor: QuantizedTensor) -> Step:
    return rotated(times_scales(tensor, tile=(1, tensor.shape[1])), group)
