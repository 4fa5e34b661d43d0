"""What a model does on the user's own inputs: which blocks matter, and which channels are loud."""

from .files import load_profile, save_profile
from .listening import listening
from .profile import Profile

__all__ = ["Profile", "listening", "load_profile", "save_profile"]
