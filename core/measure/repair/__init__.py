"""Refitting the kept blocks of a pruned model to stand in for the dropped ones. docs/methods.md has the method."""

from .pairing import check_repairable
from .repair import repair
from .stepping import ForwardCall, recording

__all__ = ["ForwardCall", "check_repairable", "recording", "repair"]
