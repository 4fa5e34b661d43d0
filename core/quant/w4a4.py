"""4-bit integers with a scale for each row, after a rotation. The bytes are comfy-kitchen's."""

from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise
from ..steps.rounding.grids import NumberGrid
from ..steps.scales import MultiplyByScales
from .format import Fit, Weights
from .names import CODES, SCALE
from .rotation import GROUP_FIELD, RotatedFormat, group_of, rotated
from .scales import row_scales
from .stored import StoredLayer

_GRID = NumberGrid.integers(7)


class W4A4(RotatedFormat):
    name = "convrot_w4a4"
    aliases = ("w4a4", "int4_convrot", "convrot_int4")
    changes_width = True
    input_limit = 7

    def fit(self, weights: Weights) -> Fit:
        return Fit(_GRID, row_scales(weights, _GRID.limit, (self.name,), least=1e-10 / _GRID.limit))

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        parts = {SCALE: PlainTensor((shape[0],), FP32, fit.scales)}
        tag = {"format": self.name, GROUP_FIELD: self.group}
        return QuantizedTensor(shape, self.name, in_nibbles(shape, codes), parts, tag, partial(_decode, self.group))

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        if stored.fields.get("format") != self.name or len(stored.codes.shape) != 2:
            return None
        rows, pairs = stored.codes.shape
        group = group_of(stored.fields, 2 * pairs)
        is_sound = rows and group and stored.has_sizes({CODES: (8, rows * pairs), SCALE: (32, rows)})
        return stored.read_as(self.name, (rows, 2 * pairs), partial(_decode, group) if is_sound else None)


def in_nibbles(shape: tuple[int, ...], codes: Step) -> PlainTensor:
    """Two 4-bit codes to a byte, the first in its low half."""

    def two_to_a_byte(pairs: torch.Tensor) -> torch.Tensor:
        return (pairs[:, 0] & 15) | (pairs[:, 1] << 4)

    packed = Blockwise(two_to_a_byte, [codes], codes.numel // 2, 1, codes.origin, torch.int8)
    return PlainTensor((shape[0], shape[1] // 2), INT8, packed)


def _decode(group: int, tensor: QuantizedTensor) -> Step:
    def unpack(packed: torch.Tensor) -> torch.Tensor:
        signed = packed.view(torch.int8)
        return torch.cat([signed << 4 >> 4, signed >> 4], 1)

    stored, width = tensor.codes.data, tensor.shape[1]
    codes = Blockwise(unpack, [stored], stored.numel, 2, stored.origin)
    return rotated(MultiplyByScales(codes, tensor.parts[SCALE].values, width, (1, width)), group)
