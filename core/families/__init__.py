"""What is known of each architecture, as data. To add one, write its entry and list it here."""

import re
from collections.abc import Iterable

from . import flux, hunyuan_video, lora, ltxv, mochi, pixart, qwen_image, sd3, text, unet, vae, wan, z_image
from .family import Family, InComfy

__all__ = ["FAMILIES", "Family", "InComfy", "detect_family"]

# The first match wins, so a variant comes before the family that it extends.
_MODULES = (lora, wan, hunyuan_video, flux, sd3, pixart, ltxv, qwen_image, z_image, mochi, unet, vae, text)
FAMILIES: tuple[Family, ...] = tuple(family for module in _MODULES for family in module.FAMILIES)

_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def detect_family(keys: Iterable[str], kind: str | None) -> Family:
    """The family of a component's keys, which come without its prefix. With no `kind`, any may match."""
    names = "\n".join({_NUMBER.sub("N", f".^.{key}.") for key in keys})

    def occurs(mark: str) -> bool:
        return any(f".{option.replace('^', '^.')}." in names for option in mark.split("|"))

    for family in FAMILIES:
        if kind in (None, family.kind) and all(map(occurs, family.marks)):
            return family
    kind = kind or "diffusion"
    return Family("unknown", kind, honours_scales=kind in ("diffusion", "text"))
