"""Quantized formats, one `Format` a file. To add one, write its file and append it to the list here."""

from ..model.dtypes import E4M3, E5M2
from ..model.tensor import LazyTensor
from .format import Format
from .fp8 import ScaledFp8
from .gguf.blocks import BLOCK_FORMATS
from .gguf.mixes import MIXES, Mix
from .int8 import Int8PerRow
from .int8_rotated import Int8Rotated
from .mxfp8 import MxFp8
from .names import TAG
from .nvfp4 import NvFp4
from .opaque import as_opaque, maker_of
from .stored import StoredLayer
from .w4a4 import W4A4
from .w4a8 import W4A8

__all__ = ["FORMATS", "FORMAT_CHOICES", "Format", "StoredLayer", "is_legacy", "read_layer"]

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
)
FORMAT_CHOICES = {it.name: it for it in _LIST}  # what Quantize offers for a model
FORMATS = {it.name: it for it in (*_LIST, *BLOCK_FORMATS.values()) if isinstance(it, Format)}  # what a layer can be


def read_layer(stored: StoredLayer) -> LazyTensor:
    """A layer that no format recognises can still be copied."""
    formats = () if maker_of(stored) or TAG in stored.parts else FORMATS.values()
    return next(filter(None, (format.recognise(stored) for format in formats)), None) or as_opaque(stored)


def is_legacy(format: str) -> bool:
    return format in FORMATS and FORMATS[format].is_legacy
