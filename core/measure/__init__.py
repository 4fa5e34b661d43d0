"""What a model does on the user's own inputs: which blocks matter, and which channels are loud."""

from ..model.profile import Profile
from .listening import listening
from .profile_files import load_profile, save_profile

__all__ = ["Profile", "listening", "load_profile", "save_profile"]
