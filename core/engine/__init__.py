"""Pulls chunks through graphs of steps. It knows nothing of models or file formats."""

from .figures import Figure
from .run import Progress, estimate_memory, stream
from .step import CHUNK, Span, Step
from .workspace import Workspace

__all__ = ["CHUNK", "Figure", "Progress", "Span", "Step", "Workspace", "estimate_memory", "stream"]
