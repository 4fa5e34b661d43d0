"""4-bit integers with a scale for each row, after a rotation. The bytes are comfy-kitchen's."""

from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise
from ..steps.grids import INT4_GRID
from ..steps.neighbours import Rounding
from ..steps.scales import MultiplyByScales
from .codec import Codec, StoredLayer
from .int8 import int8_codes, row_scales
from .names import CODES, SCALE
from .rotation import GROUP, GROUPS, rotated
from .scales import scales_of, source_of


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    def pack(pairs: torch.Tensor) -> torch.Tensor:
        return (pairs[:, 0] & 15) | (pairs[:, 1] << 4)

    (rows, columns), label = tensor.shape, rounding.label
    values, unedited = rotated(tensor.values), tensor.unedited and rotated(tensor.unedited)
    old = scales_of(source_of(tensor, rounding), (CODEC.name,))
    scales = row_scales(values, rows, old, 1e-10 / INT4_GRID.limit, label, INT4_GRID)
    codes = int8_codes(values, unedited, scales, rounding, INT4_GRID)
    packed = PlainTensor((rows, columns // 2), INT8, Blockwise(pack, [codes], codes.numel // 2, 1, label, torch.int8))
    tag = {"format": CODEC.name, "convrot_groupsize": GROUP}
    parts = {SCALE: PlainTensor((rows,), FP32, scales)}
    return QuantizedTensor(tensor.shape, CODEC.name, packed, parts, tag, partial(decode, GROUP))


def decode(group: int, tensor: QuantizedTensor) -> Step:
    def unpack(packed: torch.Tensor) -> torch.Tensor:
        signed = packed.view(torch.int8)
        return torch.cat([signed << 4 >> 4, signed >> 4], 1)

    stored, width = tensor.codes.data, tensor.shape[1]
    codes = Blockwise(unpack, [stored], stored.numel, 2, stored.origin)
    return rotated(MultiplyByScales(codes, tensor.parts[SCALE].values, width, (1, width)), group)


def recognise(stored: StoredLayer) -> QuantizedTensor | None:
    if stored.fields.get("format") != CODEC.name or len(stored.codes.shape) != 2:
        return None
    (rows, pairs), group = stored.codes.shape, stored.fields.get("convrot_groupsize", GROUP)
    is_sound = group in GROUPS and rows * pairs and 2 * pairs % group == 0
    is_sound = is_sound and stored.has_sizes({CODES: (8, rows * pairs), SCALE: (32, rows)})
    return stored.read_as(CODEC.name, (rows, 2 * pairs), partial(decode, int(group)) if is_sound else None)


CODEC = Codec("convrot_w4a4", encode, recognise, multiples=(1, GROUP), packs=True)
