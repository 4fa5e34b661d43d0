"""Which model a LoRA is for, and what that model calls each of its modules, told from names and shapes alone."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from ...families.bases import BASES, Base
from ...families.spellings.translation import Place, Translation
from ..tensor import LazyTensor
from .lora_names import ModuleName, split_part

_ON_THE_INPUT_SIDE = ("down", "diff", "hada_w1_b", "lokr_w1", "lokr_w1_b", "lokr_w2", "lokr_w2_b")
_EITHER, _COMFY, _DIFFUSERS = range(-1, 2)  # whose a name is. Higher numbers are the tables of trainers
_BLOCK = re.compile(r"(\w+)\.([0-9]{1,4})\.")


@dataclass(frozen=True)
class Reading:
    """A LoRA interpreted as being for one base model. Its modules are keyed by `ModuleName.layer`."""

    base: Base
    places: Mapping[str, Place]  # under ComfyUI's names; those that the base cannot have are absent
    is_mixed: bool  # it has both ComfyUI's names and diffusers', or those of a trainer's own
    has_its_width: bool
    is_within_its_depth: bool
    has_its_depth: bool  # in every stack
    has_diffusers_names: bool


def likeliest_readings(tensors: Mapping[str, LazyTensor], bases: Iterable[Base] = BASES) -> list[Reading]:
    """The best readings of a LoRA: several if they tie, and none if no base has most of its modules."""
    widths = _input_widths(tensors)
    ranked = [_ranked(base, widths) for base in bases]
    best = max((rank for rank, _ in ranked), default=())
    return [reading for rank, reading in ranked if rank == best and 2 * len(reading.places) > len(widths)]


def bases_text(readings: list[Reading]) -> str:
    if readings and not readings[0].has_its_width:
        return " or ".join(dict.fromkeys(it.base.family.name for it in readings)) + " by its names"
    return " or ".join(it.base.name for it in readings)


def _input_widths(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    """The number of inputs of each module of the diffusion model that the LoRA changes."""
    sides: dict[str, dict[str, int]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if (found := split_part(key)) and (module := ModuleName.of(found[0])).text_encoder is None:
            is_input = found[1] in _ON_THE_INPUT_SIDE and len(tensor.shape) > 1
            sides[module.layer][found[1]] = tensor.shape[1] if is_input else 1
    return {layer: it.get("down") or math.prod(it.values()) for layer, it in sides.items()}


def _ranked(base: Base, widths: Mapping[str, int]) -> tuple[tuple[int, ...], Reading]:
    found = {layer: it for layer in widths if (it := _names(base).read(layer))}
    places = {layer: it.place for layer, it in found.items()}
    depths: dict[str, int] = defaultdict(int)
    has_its_width = False
    for layer, place in places.items():
        if (block := _BLOCK.match(place.name)) and block[1] in base.depths:
            depths[block[1]] = max(depths[block[1]], int(block[2]) + 1)
            has_its_width |= widths[layer] == base.width
    is_within = all(depth <= base.depths[stack] for stack, depth in depths.items())
    rank = (
        len(places),
        has_its_width,
        sum(it.table <= _DIFFUSERS for it in found.values()),
        -sum(it.dotted.count(".") for it in found.values()),  # a match by chance splits into more, shorter words
        is_within,
        sum(depth == base.depths[stack] for stack, depth in depths.items()),
        has_its_width or base.is_respelled,  # on names alone, prefer a reading that can convert them
    )
    tables = {it.table for it in found.values()}
    is_mixed = {_COMFY, _DIFFUSERS} <= tables or max(tables, default=0) > _DIFFUSERS
    return rank, Reading(base, places, is_mixed, has_its_width, is_within, depths == base.depths, _DIFFUSERS in tables)


@dataclass(frozen=True)
class _Found:
    place: Place
    table: int
    dotted: str  # the name as that table has it


class _Names:
    """Looks up layers in one base. kohya's names have lost their dots, which the base's vocabulary restores."""

    def __init__(self, base: Base) -> None:
        family, own, lacking = base.family, {*base.words.split(), *base.depths}, set(base.lacks.split())
        self._tables = [
            (number, Translation(it, base.shapes))
            for number, it in enumerate((family.spelling, *family.lora_spellings), 1)
            if it and base.is_respelled
        ]
        self._native = _any_of(own.union(*(table.words[0] for _, table in self._tables)) - lacking)
        self._others = {number: _any_of(own | table.words[1] - lacking) for number, table in self._tables}

    def read(self, layer: str) -> _Found | None:
        native = _dotted(self._native, layer)
        as_it_is = Place(native, 0, (1,), False)
        for _, table in self._tables:
            if native and (pieces := table.pieces(native, 1)):
                return _Found(as_it_is, _EITHER if pieces[0].name == native else _COMFY, native)
        for number, table in self._tables:
            if (name := _dotted(self._others[number], layer)) and (place := table.place(name)):
                return _Found(place, number, name)
        return _Found(as_it_is, _EITHER, native) if native else None


_names = cache(_Names)


def _any_of(words: set[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))}|[0-9]+)(?:_|$)")


def _dotted(word: re.Pattern[str], layer: str) -> str:
    segments, position = [], 0
    while position < len(layer):
        if not (match := word.match(layer, position)):
            return ""
        segments.append(match[1])
        position = match.end()
    return ".".join(segments)
