"""Reads `awq_w4a16` in comfy-kitchen's layout: 4-bit integers, with a scale and an offset for each run in a row."""

import torch

from ..engine import Step
from ..model.tensor import QuantizedTensor
from ..steps.functions import Blockwise, RowWise
from .names import GROUP_SIZE, SCALE
from .scaled import extra_fields
from .stored import StoredLayer, with_foreign_tag

_NAME = "awq_w4a16"
_OFFSETS = ("weight_zeros", "weight_zero")  # comfy-kitchen's name, and that of some converters


def read_awq(stored: StoredLayer) -> QuantizedTensor | None:
    codes = stored.codes
    offsets = next((name for name in _OFFSETS if stored.has_only(SCALE, name)), None)
    if stored.fields.get("format") != _NAME or offsets is None or set(extra_fields(stored)) - {GROUP_SIZE}:
        return None
    if len(codes.shape) != 2 or codes.encoding not in ("int8", "uint8") or not codes.numel:
        return None
    rows, columns, run = codes.rows, 2 * codes.shape[1], stored.fields.get(GROUP_SIZE, 64)
    if type(run) is not int or run < 1 or columns % run:
        return None
    parts = (stored.parts[SCALE], stored.parts[offsets])
    if not all(it.shape == (columns // run, rows) and it.dtype.is_real for it in parts):
        return None
    return QuantizedTensor((rows, columns), _NAME, codes, with_foreign_tag(stored.parts, stored.tag), decode=_decode)


def _decode(tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor) -> torch.Tensor:
        pairs = codes.view(torch.uint8)
        return torch.cat([pairs & 15, pairs >> 4], 1).float().sub_(8)

    def rescale(rows: slice, codes: torch.Tensor, *columns: torch.Tensor) -> torch.Tensor:
        scales, offsets = (it.view(-1, tensor.rows)[:, rows].T.float().unsqueeze(2) for it in columns)
        return (codes.view(len(codes), scales.shape[1], -1) * scales).add_(offsets)

    codes = tensor.codes.data
    # They are stored with a column for each of the layer's rows, so they are held whole, in their own type.
    whole = [tensor.parts[name].data for name in (SCALE, *_OFFSETS) if name in tensor.parts]
    integers = Blockwise(unpack, [codes], codes.numel, 2, codes.origin)
    return RowWise(rescale, integers, tensor.shape[1], codes.origin, whole)
