"""Finding the lists of repeated blocks, in any architecture."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from ...families.stack_facts import StackFacts
from ..tensor import LazyTensor
from .components import Component

_NUMBER = re.compile(r"\.(0|[1-9][0-9]{0,5})(?=\.)")
_MOST_NESTED = 16  # a key of hundreds of numbers must not cost their square
_STACK_NAME = re.compile(r"(blocks?|layers|refiner)$")


@dataclass(frozen=True, eq=False)
class Stack:
    name: str  # what comes before the block number, with the component's prefix
    component: Component
    blocks: Mapping[int, tuple[str, ...]]  # each block's keys, in ascending order of blocks

    @property
    def bare_name(self) -> str:
        return self.component.bare(self.name)

    @cached_property
    def facts(self) -> StackFacts:
        return self.component.family.stack(self.bare_name)

    @property
    def depth(self) -> int:
        return len(self.blocks)

    @property
    def has_gaps(self) -> bool:
        return max(self.blocks) >= self.depth

    def inner(self, key: str) -> str:
        """A key's name within its block."""
        return key[len(self.name) + 1 :].partition(".")[2]

    def key(self, block: int, inner: str) -> str:
        return f"{self.name}.{block}.{inner}"


def find_stacks(component: Component, tensors: Mapping[str, LazyTensor]) -> list[Stack]:
    candidates: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    for key in component.keys:
        for match in islice(_NUMBER.finditer(key, len(component.prefix)), _MOST_NESTED):
            candidates[key[: match.start()]][int(match[1])].append(key)
    stacks = [
        Stack(name, component, {index: tuple(blocks[index]) for index in sorted(blocks)})
        for name, blocks in sorted(candidates.items())
    ]
    return [stack for stack in stacks if _repeats(stack, tensors)]


def _repeats(stack: Stack, tensors: Mapping[str, LazyTensor]) -> bool:
    """True if the numbers count repeated blocks, and not positions in a small sequence such as `time_embed.2`."""
    blocks = [{stack.inner(key): tensors[key].shape for key in keys} for keys in stack.blocks.values()]
    if not any("." in inner for block in blocks for inner in block):
        return stack.depth > 1 and not stack.has_gaps and all(block == blocks[0] for block in blocks)
    if _STACK_NAME.search(stack.name):
        return True
    shared = set(blocks[0]).intersection(*blocks)
    return stack.depth > 1 and 2 * len(shared) >= min(map(len, blocks))
