"""int8 by rows, after a Hadamard rotation of each group of columns. The bytes are comfy-kitchen's."""

import math
from dataclasses import replace

from ..engine import Step
from ..model.dtypes import INT8
from ..model.tensor import LazyTensor, QuantizedTensor
from ..steps.neighbours import Rounding
from .codec import Codec, StoredLayer
from .int8 import int8_codes, int8_layer, row_scales
from .names import CODES, SCALE, TAG_FORMATS
from .rotation import GROUP, rotated
from .scaled import times_scales
from .scales import scales_of, source_of


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    values, unedited = rotated(tensor.values), tensor.unedited and rotated(tensor.unedited)
    old = scales_of(source_of(tensor, rounding), ("int8_rotated",))
    scales = row_scales(values, tensor.shape[0], old, 1e-30, rounding.label)
    layer = int8_layer(tensor.shape, int8_codes(values, unedited, scales, rounding), scales)
    tag = {**(layer.tag or {}), "convrot": True, "convrot_groupsize": GROUP}
    return replace(layer, format="int8_rotated", tag=tag, decode=decode)


def decode(tensor: QuantizedTensor) -> Step:
    return rotated(times_scales(tensor, tile=(1, tensor.shape[1])))


def recognise(stored: StoredLayer) -> QuantizedTensor | None:
    fields, shape = stored.fields, stored.codes.shape
    is_rotated = fields.get("convrot") and fields.get("convrot_groupsize", GROUP) == GROUP
    if not (is_rotated and fields.get("format") == TAG_FORMATS[INT8] and stored.codes.dtype is INT8):
        return None
    is_sound = CODEC.fits(shape) and stored.has_sizes({CODES: (8, math.prod(shape)), SCALE: (32, shape[0])})
    return stored.read_as(CODEC.name, shape, decode if is_sound else None)


CODEC = Codec("int8_rotated", encode, recognise, multiples=(1, GROUP))
