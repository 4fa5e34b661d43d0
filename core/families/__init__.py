"""What is known of each architecture, as data. To add one, write its entry and list it here."""

import re

from . import flux, hunyuan, images, lora, lumina, others, text, unet, vae, videos, wan
from .family import Family, InComfy
from .parts import accounts_for, layers_in_blocks
from .spellings.table import Shapes

__all__ = ["BY_ID", "CONVERTIBLE", "FAMILIES", "Family", "InComfy", "Shapes", "detect_family", "matching_families"]

_MODULES = (unet, flux, lumina, images, wan, hunyuan, videos, others, text, vae, lora)
FAMILIES: tuple[Family, ...] = tuple(family for module in _MODULES for family in module.FAMILIES)
BY_ID = {family.id: family for family in FAMILIES}
CONVERTIBLE = tuple(sorted({family.name for family in FAMILIES if family.is_convertible}))

_KINDS = ("lora", "diffusion", "vae", "text")  # by precedence: a diffusion model may hold a text encoder
_NUMBER = re.compile(r"(?<=\.)[0-9]+(?=\.)")


def detect_family(shapes: Shapes, kind: str | None) -> Family:
    """The family of a component, whose keys come without its prefix. With no `kind`, any may match."""
    unknown = Family("unknown", "unknown", kind=kind or "diffusion", honours_scales=kind in (None, "diffusion", "text"))
    return next(iter(matching_families(shapes, kind)), unknown)


def matching_families(shapes: Shapes, kind: str | None) -> list[Family]:
    """The families whose marks and parts fit, less any that another wins over. Two mean a fault in the data."""
    names = "\n".join({_NUMBER.sub("N", f".^.{key}.") for key in shapes})

    def occurs(mark: str) -> bool:
        return any(f".{option.replace('^', '^.')}." in names for option in mark.split("|"))

    def has_shape(end: str, sizes: tuple[int | None, ...]) -> bool:
        found = (shape for key, shape in shapes.items() if key.endswith(end) and f".{key}".endswith(f".{end}"))
        return any(_fits(shape, sizes) for shape in found)

    def is_marked(family: Family) -> bool:
        return (
            all(map(occurs, family.marks))
            and not any(map(occurs, family.lacks))
            and all(has_shape(*item) for item in family.shapes.items())
            and all(_fits(shapes[key], sizes) for key, sizes in family.fixed_shapes.items() if key in shapes)
        )

    kinds = [kind] if kind else _KINDS
    for wanted in kinds:
        marked = [family for family in FAMILIES if family.kind == wanted and is_marked(family)]
        layers = layers_in_blocks(shapes if marked else ())
        if found := [family for family in marked if accounts_for(family, layers)]:
            beaten = {id for family in found for id in family.wins_over + family.variant_of}
            return [family for family in found if family.id not in beaten]
    return []


def _fits(shape: tuple[int, ...], sizes: tuple[int | None, ...]) -> bool:
    return len(shape) == len(sizes) and all(size in (None, it) for size, it in zip(sizes, shape, strict=True))
