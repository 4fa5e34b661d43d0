"""Blocks are paired by number, so whatever pairs them must know that Prune changed the numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .wording import ranges_text


@dataclass(frozen=True)
class Renumbering:
    kept: tuple[int, ...]  # the old number of each block
    stack: str = field(compare=False)  # for messages only: a model and its LoRA spell it differently


def renumberings(stack: str, kept: Sequence[int]) -> frozenset[Renumbering]:
    """Empty if only the last blocks were dropped."""
    return frozenset() if list(kept) == list(range(len(kept))) else frozenset({Renumbering(tuple(kept), stack)})


def unlike_numbering(one: frozenset[Renumbering], one_name: str, other: frozenset[Renumbering], other_name: str) -> str:
    """How two sides' block numbers have come to differ, or nothing."""
    return "; ".join(
        f"{it.stack} of {name} was pruned to {ranges_text(it.kept)} and renumbered"
        for own, name in ((one - other, one_name), (other - one, other_name))
        for it in sorted(own, key=lambda it: it.kept)
    )
