"""Applying a family's table of spellings to names."""

from dataclasses import dataclass

from .family import Spelling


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
        self._places = {
            source: Place(target, position, len(sources), target in spelling.swapped_halves)
            for target, names in spelling.modules.items()
            for sources in [(names,) if isinstance(names, str) else names]
            for position, source in enumerate(sources)
        }

    def place(self, key: str) -> Place | None:
        """By the longest entry that the key begins with."""
        parts = key.split(".")
        numbers = [index for index, part in enumerate(parts) if part.isdecimal()]
        for length in range(len(parts), 0, -1):
            head, rest = parts[:length], parts[length:]
            place, block = self._places.get(".".join(head)), ""
            if place is None and numbers and numbers[0] < length:
                block, head[numbers[0]] = head[numbers[0]], "N"
                place = self._places.get(".".join(head))
            if place is not None:
                if rest == ["weight"] and place.name.endswith("_norm"):
                    rest = [self._spelling.norm_leaf]
                name = ".".join([block if part == "N" else part for part in place.name.split(".")] + rest)
                return Place(name, place.position, place.pieces, place.swaps_halves)
        return None
