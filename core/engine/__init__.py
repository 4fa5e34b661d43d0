"""Pulls chunks through graphs of steps. It knows nothing of models or file formats."""

from .run import Progress, estimate_memory, stream
from .step import CHUNK, Span, Step
from .workspace import Workspace

__all__ = ["CHUNK", "Progress", "Span", "Step", "Workspace", "estimate_memory", "stream"]
