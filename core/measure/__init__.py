"""What needs a look at the data: comparing, quantizing to a size, and profiling a model as it runs."""

from ..model.profile import Profile
from .listening import listening
from .profile_files import load_profile, save_profile

__all__ = ["Profile", "listening", "load_profile", "save_profile"]
