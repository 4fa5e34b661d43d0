"""Quantized formats, one `Format` a file. To add one, write its file and append it to the list here."""

from dataclasses import replace

from ..model.dtypes import E4M3, E5M2
from ..model.tensor import LazyTensor, QuantizedTensor
from .awq import read_awq
from .bitsandbytes import read_eight_bits, read_four_bits
from .format import Format
from .fp8 import ScaledFp8
from .gguf.blocks import BLOCK_FORMATS
from .gguf.mixes import MIXES, Mix
from .int8 import Int8PerRow
from .int8_rotated import Int8Rotated
from .mxfp8 import MxFp8
from .names import TAG, TAG_FORMATS
from .nvfp4 import NvFp4
from .opaque import as_opaque, maker_of
from .stored import StoredLayer
from .w4a4 import W4A4
from .w4a8 import W4A8
from .w6a8 import W6A8

__all__ = ["FORMATS", "FORMAT_CHOICES", "Format", "StoredLayer", "format_name", "is_legacy", "read_layer"]

# Saved workflows depend on this order.
_LIST: tuple[Format | Mix, ...] = (
    ScaledFp8(E4M3),
    ScaledFp8(E5M2),
    Int8PerRow(),
    Int8Rotated(),
    MxFp8(),
    NvFp4(),
    *MIXES,
    W4A4(),
    W4A8(),
    W6A8(),
)
_READ_ONLY = (read_four_bits, read_eight_bits, read_awq)  # each gives a layer, or None for one in another format
FORMAT_CHOICES = {it.name: it for it in _LIST}  # what Quantize offers for a model
FORMATS = {it.name: it for it in (*_LIST, *BLOCK_FORMATS.values()) if isinstance(it, Format)}  # what a layer can be
_NAMES = {name.lower(): name for name in (*FORMAT_CHOICES, *FORMATS)} | {
    alias: it.name for it in FORMATS.values() for alias in it.aliases
}


def format_name(typed: str) -> str:
    """Our name for a format that is typed in any letter case, or under another name that people use."""
    return _NAMES.get(str(typed).strip().lower(), typed)


def read_layer(stored: StoredLayer) -> LazyTensor:
    """A layer that no format recognises can still be copied."""
    if stored.tag is not None and "format" not in stored.fields and stored.codes.dtype in TAG_FORMATS:
        stored = replace(stored, tag={"format": TAG_FORMATS[stored.codes.dtype], **stored.tag})
    formats = () if maker_of(stored) or TAG in stored.parts else FORMATS.values()
    readers = (*_READ_ONLY, *(format.recognise for format in formats))
    layer = next(filter(None, (read(stored) for read in readers)), None) or as_opaque(stored)
    return replace(layer, was_tagged=True) if stored.tag and isinstance(layer, QuantizedTensor) else layer


def is_legacy(format: str) -> bool:
    return format in FORMATS and FORMATS[format].is_legacy
