"""How the blocks of a stack get new numbers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import TypeVar

from .anatomy.lora_names import with_number

T = TypeVar("T")


class BlockMap:
    """The old block behind each new block number. An old block may be dropped, moved, or used more than once."""

    def __init__(self, old_numbers: Mapping[int, int]) -> None:
        self.old_numbers = old_numbers  # by new number
        self._new_numbers: dict[int, list[int]] = defaultdict(list)
        for new, old in old_numbers.items():
            self._new_numbers[old].append(new)

    @classmethod
    def keeping(cls, blocks: Sequence[int]) -> "BlockMap":
        """Number these old blocks from 0, in the order given."""
        return cls(dict(enumerate(blocks)))

    @classmethod
    def between(cls, old: Sequence[int], new: Sequence[int]) -> "BlockMap":
        """Map one pruning of a stack to another. Each lists its blocks by the numbers that they first had.

        The copies of a repeated block pair up in turn, and the last stands in for any that are lacking.
        """
        places = cls.keeping(old)
        copies = {it: chain(found, repeat(found[-1])) for it in set(new) if (found := places.new_numbers(it))}
        return cls({number: next(copies[original]) for number, original in enumerate(new) if original in copies})

    def new_numbers(self, block: int) -> list[int]:
        return self._new_numbers.get(block, [])

    def new_names(self, name: str, place: slice | None) -> list[str]:
        """Renumber a key or module whose block number stands at `place`. One outside the stack keeps its name."""
        if place is None:
            return [name]
        return [with_number(name, place, number) for number in self.new_numbers(int(name[place]))]

    def pick(self, per_block: Sequence[T]) -> list[T]:
        """Turn a list with an item for each old block into one for the new blocks."""
        return [per_block[old] for old in self.old_numbers.values() if old < len(per_block)]
