"""A case for every class of diffusion model in ComfyUI, built from the host's own networks and without data.

Sizes that the host neither fixes nor has as defaults were entered from memory of the releases.
"""

from . import images, others, unets, videos
from .case import Case

CASES: dict[str, Case] = unets.CASES | images.CASES | videos.CASES | others.CASES

# Host classes that can have no case, each with the reason.
EXCEPTIONS: dict[str, str] = {}
