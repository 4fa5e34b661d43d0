"""Layers that we can copy, rename and prune, but not compute with. All they need is a name and a shape."""

from dataclasses import replace

from ..model.tensor import QuantizedTensor
from .names import TAG, TAG_FORMATS
from .scaled import extra_fields
from .stored import StoredLayer

# A member that gives away another tool's format, and that format's name.
FOREIGN_SIGNS = {
    "weight.absmax": "bitsandbytes 4-bit",
    "SCB": "bitsandbytes int8",
    "qzeros": "GPTQ or AWQ",
    "wscales": "Nunchaku",
    "weight_packed": "compressed-tensors",
    "weight._data": "quanto",
    "weight._data._data": "quanto",
    "biases": "MLX",
    "W_q": "HQQ",
    "_weight_qdata": "torchao",
    "qweight": "packed integers",
}
_VALUES_IN_A_CODE = {"nvfp4": 2, "awq_w4a16": 2, "mxfp8": 1} | dict.fromkeys(TAG_FORMATS.values(), 1)
_SHOWN = 80  # characters of a stranger's text


def maker_of(stored: StoredLayer) -> str:
    """The other tool that wrote the layer, if one did."""
    return next((name for sign, name in FOREIGN_SIGNS.items() if sign in (stored.codes_name, *stored.parts)), "")


def as_opaque(stored: StoredLayer) -> QuantizedTensor:
    """A layer that we cannot decode. Its true shape is known only from its tag, or from its format's packing."""
    layer = stored.read_as(maker_of(stored) or _name(stored), stored.codes.shape, None)
    match stored.fields.get("orig_shape"), layer.shape:
        case [int() as rows, int() as columns], _ if min(rows, columns) > 0 and rows * columns <= 8 * layer.nbytes:
            return replace(layer, shape=(rows, columns))
        case _, (rows, columns) if packing := _VALUES_IN_A_CODE.get(str(stored.fields.get("format"))):
            return replace(layer, shape=(rows, columns * packing))
    is_untagged_fp8 = stored.tag is None and TAG not in stored.parts and stored.codes.dtype.is_real
    return replace(layer, has_true_shape=is_untagged_fp8)


def _name(stored: StoredLayer) -> str:
    dtype, fields = stored.codes.dtype, stored.fields
    if TAG in stored.parts:
        return "a format with an unreadable tag"
    format = str(fields.get("format", "a format that its tag does not name"))[:_SHOWN]
    if stored.tag is not None and format != TAG_FORMATS.get(dtype):
        return f"{format} in {dtype.name} codes" if format in TAG_FORMATS.values() else format
    if fields.get("convrot"):
        return f"int8_rotated in groups of {str(fields.get('convrot_groupsize', 256))[:20]}"
    if extra := extra_fields(stored):
        return f"{format} with {extra[0][:_SHOWN]}"
    parts = f"{dtype.name} codes with {', '.join(stored.parts)}"
    method = stored.settings.get("quant_method") if isinstance(stored.settings, dict) else None
    return f"{method[:_SHOWN]} ({parts})" if isinstance(method, str) else parts
