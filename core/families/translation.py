"""Applying a family's table of spellings to names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from .family import Spelling

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Place:
    """Where something that diffusers names lies under ComfyUI's names."""

    name: str
    position: int  # among the pieces that are joined there
    pieces: int
    swaps_halves: bool


class Translation:
    def __init__(self, spelling: Spelling) -> None:
        self._spelling = spelling
        self._sources = {
            target: (target, [names] if isinstance(names, str) else list(names))
            for target, names in spelling.modules.items()
        }
        self._places = {
            source: Place(target, position, len(sources), target in spelling.swapped_halves)
            for target, sources in self._sources.values()
            for position, source in enumerate(sources)
        }

    def place(self, key: str) -> Place | None:
        """From diffusers' name to ComfyUI's."""
        place, block, rest = _longest_entry(self._places, key)
        if place is None:
            return None
        if rest == ["weight"] and place.name.endswith("_norm"):
            rest = [self._spelling.norm_leaf]
        return Place(_filled(place.name, block, rest), place.position, place.pieces, place.swaps_halves)

    def sources(self, module: str) -> tuple[list[str], bool]:
        """From ComfyUI's name to diffusers' one or several, and whether the halves are swapped."""
        entry, block, rest = _longest_entry(self._sources, module)
        target, sources = entry or ("", [])
        return [_filled(source, block, rest) for source in sources], target in self._spelling.swapped_halves


def _longest_entry(table: Mapping[str, Entry], name: str) -> tuple[Entry | None, str, list[str]]:
    """The entry that the name begins with, the block number that its `N` stands for, and the remaining segments."""
    parts = name.split(".")
    number = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
    general = [("N" if index == number else part) for index, part in enumerate(parts)]
    for length in range(len(parts), 0, -1):
        for head in (".".join(parts[:length]), ".".join(general[:length])):
            if head in table:
                return table[head], "".join(parts[number : number + 1]), parts[length:]
    return None, "", []


def _filled(pattern: str, block: str, rest: list[str]) -> str:
    return ".".join([block if part == "N" else part for part in pattern.split(".")] + rest)
