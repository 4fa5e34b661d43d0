"""Pulls chunks through graphs of steps. It knows nothing of models or file formats."""

from .figures import Entry, Figure, Findings, totals
from .run import Progress, estimate_memory, gathering, read_whole, run_steps
from .step import CHUNK, Span, Step
from .workspace import Workspace

__all__ = [
    "CHUNK",
    "Entry",
    "Figure",
    "Findings",
    "Progress",
    "Span",
    "Step",
    "Workspace",
    "estimate_memory",
    "gathering",
    "read_whole",
    "run_steps",
    "totals",
]
