"""Quantized layers: joined into one tensor as they are read, and spelled out again as they are written."""

from .join import join_layers
from .spell import LAYOUTS, spell_out

__all__ = ["LAYOUTS", "join_layers", "spell_out"]
