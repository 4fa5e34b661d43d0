"""Runs large jobs with fused loops where numba is installed. They give the same bytes as the plain steps."""

from .choice import stream
from .together import stream_together

__all__ = ["stream", "stream_together"]
