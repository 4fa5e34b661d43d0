"""Refitting the kept blocks of a pruned model to stand in for the dropped ones. docs/methods.md has the method."""

from .pairing import check_repairable
from .repair import repair
from .stepping import Call, recording

__all__ = ["Call", "check_repairable", "recording", "repair"]
