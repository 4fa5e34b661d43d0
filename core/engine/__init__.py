"""Pulls chunks through graphs of steps. It knows nothing of models or file formats."""

from .run import Progress, stream
from .step import CHUNK, Span, Step
from .workspace import Workspace

__all__ = ["CHUNK", "Progress", "Span", "Step", "Workspace", "stream"]
