"""What the nodes stand on: folders, progress and the catalogue. ComfyUI supplies them, or the command line does."""

from .interface import Host
from .sessions import current, session, using

__all__ = ["Host", "current", "session", "using"]
