"""Quantized formats, one `Codec` a file. To add one, write its file and append it to the list here."""

from collections.abc import Iterable

from ..model.tensor import LazyTensor
from . import fp8, int8, int8_rotated, mxfp8, nvfp4
from .codec import Codec, StoredLayer
from .names import TAG
from .opaque import as_opaque, maker_of

__all__ = ["CODECS", "Codec", "StoredLayer", "comfy_needed", "is_legacy", "read_layer"]

# Saved workflows depend on this order.
CODECS = {
    codec.name: codec
    for codec in (
        fp8.E4M3_CODEC,
        fp8.E5M2_CODEC,
        int8.CODEC,
        int8_rotated.CODEC,
        mxfp8.CODEC,
        nvfp4.CODEC,
    )
}


def read_layer(stored: StoredLayer) -> LazyTensor:
    """What no codec recognises can still be copied."""
    codecs = () if maker_of(stored) or TAG in stored.parts else CODECS.values()
    return next(filter(None, (codec.recognise(stored) for codec in codecs)), None) or as_opaque(stored)


def is_legacy(format: str) -> bool:
    return format in CODECS and CODECS[format].is_legacy


def comfy_needed(formats: Iterable[str]) -> str:
    if all(map(is_legacy, formats)):
        return "any ComfyUI from 0.3.64"
    return "a ComfyUI as new as 0.33; 0.3.64 cannot load it"
