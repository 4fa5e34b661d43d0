"""Quantized formats, one `Codec` a file. To add one, write its file and append it to the list here."""

from collections.abc import Collection

from ..model.tensor import LazyTensor
from . import fp8, int8, int8_rotated, mxfp8, nvfp4, w4a4, w4a8
from .codec import Codec, StoredLayer
from .gguf.mixes import MIXES, Mix
from .names import TAG
from .opaque import as_opaque, maker_of

__all__ = ["CODECS", "FORMATS", "Codec", "Mix", "StoredLayer", "comfy_needed", "is_legacy", "read_layer"]

# Saved workflows depend on this order.
_LIST: tuple[Codec | Mix, ...] = (
    fp8.E4M3_CODEC,
    fp8.E5M2_CODEC,
    int8.CODEC,
    int8_rotated.CODEC,
    mxfp8.CODEC,
    nvfp4.CODEC,
    *MIXES,
    w4a4.CODEC,
    w4a8.CODEC,
)
FORMATS = {format.name: format for format in _LIST}
CODECS = {name: format for name, format in FORMATS.items() if isinstance(format, Codec)}


def read_layer(stored: StoredLayer) -> LazyTensor:
    """What no codec recognises can still be copied."""
    codecs = () if maker_of(stored) or TAG in stored.parts else CODECS.values()
    return next(filter(None, (codec.recognise(stored) for codec in codecs)), None) or as_opaque(stored)


def is_legacy(format: str) -> bool:
    return format in CODECS and CODECS[format].is_legacy


def comfy_needed(formats: Collection[str]) -> str:
    if any(format not in CODECS for format in formats):
        return "the ComfyUI-GGUF pack, and a `filename` that ends in `.gguf`"
    if all(map(is_legacy, formats)):
        return "any ComfyUI from 0.3.64"
    return "a ComfyUI as new as 0.33; 0.3.64 cannot load it"
