"""Quantized layers: joined into one tensor as they are read, and spelled out again as they are written.

To add a format, give it a `Format` and list it here.
"""

from . import scaled
from .blocks import BLOCK_FORMATS
from .codec import Format

__all__ = ["FORMATS", "Format"]

FORMATS = {format.name: format for format in (*scaled.FORMATS, *(it.format for it in BLOCK_FORMATS))}
