"""Layers that we can copy, rename and prune, but not compute with. All they need is a name and a shape."""

from ..model.tensor import QuantizedTensor
from .codec import StoredLayer
from .names import TAG, TAG_FORMATS
from .scaled import extra_fields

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
    "qweight": "packed integers",
}
_TWO_VALUES_A_BYTE = ("nvfp4", "convrot_w4a4", "asym_w4a8_int8")
_SHOWN = 80  # characters of a stranger's text


def maker_of(stored: StoredLayer) -> str:
    """The other tool that wrote the layer, if one did."""
    return next((name for sign, name in FOREIGN_SIGNS.items() if sign in (stored.codes_name, *stored.parts)), "")


def as_opaque(stored: StoredLayer) -> QuantizedTensor:
    name, shape = maker_of(stored) or _name(stored), stored.codes.shape
    if name in _TWO_VALUES_A_BYTE and len(shape) == 2:
        shape = (shape[0], 2 * shape[1])
    return stored.read_as(name, shape, None)


def _name(stored: StoredLayer) -> str:
    dtype, fields = stored.codes.dtype, stored.fields
    if TAG in stored.parts:
        return "a format with an unreadable tag"
    format = str(fields.get("format"))[:_SHOWN]
    if stored.tag is not None and format != TAG_FORMATS.get(dtype):
        return f"{format} in {dtype.name} codes" if format in TAG_FORMATS.values() else format
    if fields.get("convrot"):
        return f"int8_rotated in groups of {str(fields.get('convrot_groupsize', 256))[:20]}"
    if extra := extra_fields(stored):
        return f"{format} with {extra[0][:_SHOWN]}"
    return f"{dtype.name} codes with {', '.join(stored.parts)}"
