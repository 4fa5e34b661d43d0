"""Applying a table to keys, in either direction."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from .table import Shapes, Spelling, SpellingRule

T = TypeVar("T")
_NORM = re.compile(r"(_norm|\.norms\.N)$")


@dataclass(frozen=True)
class Piece:
    """Some rows of a module of ComfyUI's, which diffusers keeps as a module of its own."""

    name: str
    rows: range
    swaps_halves: bool = False


@dataclass(frozen=True)
class Place:
    """Where something that diffusers names lies under ComfyUI's names."""

    name: str
    position: int  # among the pieces that are joined there
    shares: tuple[int, ...]  # of the rows, for each of those pieces
    swaps_halves: bool

    @property
    def pieces(self) -> int:
        return len(self.shares)


class Translation:
    def __init__(self, spelling: Spelling | SpellingRule, shapes: Shapes, norm_leaf: str = "weight") -> None:
        spelling = spelling if isinstance(spelling, Spelling) else spelling(shapes)
        self._spelling, self._norm_leaf = spelling, norm_leaf
        self._sources = {
            target: (target, [names] if isinstance(names, str) else list(names))
            for target, names in spelling.modules.items()
        }
        self._places = {
            source: Place(target, position, self._shares(target), target in spelling.swapped_halves)
            for target, sources in self._sources.values()
            for position, source in enumerate(sources)
        }

    def place(self, key: str) -> Place | None:
        """Translate one of diffusers' names to its place under ComfyUI's."""
        place, block, rest = _longest_entry(self._places, key)
        if place is None:
            return None
        if rest == ["weight"] and _NORM.search(place.name):
            rest = [self._norm_leaf]
        return Place(_filled(place.name, block, rest), place.position, place.shares, place.swaps_halves)

    def pieces(self, name: str, rows: int) -> list[Piece]:
        """Translate ComfyUI's name of a key or a module to diffusers' one or several."""
        entry, block, rest = _longest_entry(self._sources, name)
        if entry is None:
            return []
        target, sources = entry
        if rest == ["scale"] and _NORM.search(target):
            rest = ["weight"]
        shares = self._shares(target)
        starts = [rows // sum(shares) * sum(shares[:position]) for position in range(len(sources))]
        return [
            Piece(_filled(source, block, rest), range(start, stop), target in self._spelling.swapped_halves)
            for source, start, stop in zip(sources, starts, [*starts[1:], rows], strict=True)
        ]

    def is_unused(self, key: str) -> bool:
        return key in self._spelling.unused

    @property
    def words(self) -> tuple[set[str], set[str]]:
        """The segments of ComfyUI's names, and of diffusers'."""
        native = {word for name in self._sources for word in name.split(".")}
        other = {word for name in self._places for word in name.split(".")}
        return native, other

    def _shares(self, target: str) -> tuple[int, ...]:
        return self._spelling.row_shares.get(target, (1,) * len(self._sources[target][1]))


def _longest_entry(table: Mapping[str, T], name: str) -> tuple[T | None, str, list[str]]:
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
