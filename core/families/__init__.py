"""What is known of each architecture, as data. To add one, write its entry and list it here."""

import re
from collections.abc import Iterable

from . import flux, hunyuan_video, lora, ltxv, mochi, pixart, qwen_image, sd3, text, unet, vae, wan, z_image
from .family import Family, InComfy

__all__ = ["FAMILIES", "Family", "InComfy", "detect_family", "matching_families"]

_MODULES = (
    flux,
    hunyuan_video,
    lora,
    ltxv,
    mochi,
    pixart,
    qwen_image,
    sd3,
    text,
    unet,
    vae,
    wan,
    z_image,
)
FAMILIES: tuple[Family, ...] = tuple(family for module in _MODULES for family in module.FAMILIES)

_KINDS = ("lora", "diffusion", "vae", "text")  # by precedence: a diffusion model may hold a text encoder
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def detect_family(keys: Iterable[str], kind: str | None) -> Family:
    """The family of a component's keys, which come without its prefix. With no `kind`, any may match."""
    unknown = Family("unknown", "unknown", kind=kind or "diffusion", honours_scales=kind in (None, "diffusion", "text"))
    return next(iter(matching_families(keys, kind)), unknown)


def matching_families(keys: Iterable[str], kind: str | None) -> list[Family]:
    """Those whose marks all occur, and over which no other such family wins. More than one is a fault of the data."""
    names = "\n".join({_NUMBER.sub("N", f".^.{key}.") for key in keys})

    def occurs(mark: str) -> bool:
        return any(f".{option.replace('^', '^.')}." in names for option in mark.split("|"))

    for wanted in [kind] if kind else _KINDS:
        if found := [family for family in FAMILIES if family.kind == wanted and all(map(occurs, family.marks))]:
            return [family for family in found if not any(family.id in other.wins_over for other in found)]
    return []
