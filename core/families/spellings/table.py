"""Tables between diffusers' names and ComfyUI's, and applying them to keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

Entry = TypeVar("Entry")


@dataclass(frozen=True)
class Spelling:
    """How diffusers' names become ComfyUI's. `N` stands for a block number."""

    # A module or tensor, and the one or several that it is made of. Several are joined row after row.
    modules: Mapping[str, Sequence[str]]
    swapped_halves: tuple[str, ...] = ()  # modules whose scale and shift change places
    row_shares: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the pieces, where they are not equal


def same(*names: str) -> dict[str, Sequence[str]]:
    """Modules that both spellings call alike."""
    return {name: name for name in names}


def within(native: str, diffusers: str, modules: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """The same table, one level down."""
    return {
        f"{native}.{target}": tuple(f"{diffusers}.{name}" for name in ([names] if isinstance(names, str) else names))
        for target, names in modules.items()
    }


def qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.to_{letter}" for letter in "qkv")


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
    pieces: int
    swaps_halves: bool


class Translation:
    def __init__(self, spelling: Spelling, norm_leaf: str = "weight") -> None:
        self._spelling, self._norm_leaf = spelling, norm_leaf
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
            rest = [self._norm_leaf]
        return Place(_filled(place.name, block, rest), place.position, place.pieces, place.swaps_halves)

    def pieces(self, module: str, rows: int) -> list[Piece]:
        """From ComfyUI's name to diffusers' one or several."""
        entry, block, rest = _longest_entry(self._sources, module)
        if entry is None:
            return []
        target, sources = entry
        shares = self._spelling.row_shares.get(target, (1,) * len(sources))
        starts = [rows // sum(shares) * sum(shares[:position]) for position in range(len(sources))]
        return [
            Piece(_filled(source, block, rest), range(start, stop), target in self._spelling.swapped_halves)
            for source, start, stop in zip(sources, starts, [*starts[1:], rows], strict=True)
        ]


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
