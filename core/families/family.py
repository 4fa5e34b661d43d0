"""The shape of what we know about an architecture. Only what keys cannot tell belongs here."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from .spellings.table import Spelling
from .stack_facts import StackFacts, facts_for


class InComfy(Enum):
    LOADS = "loads"
    CONVERTS = "converts"  # renames the keys as it loads, and loses any scales on the way
    FAILS = "fails"  # does not know this spelling


# A slice: one number for each of those blocks. Text: one for the text encoders of that family, or for all if it is
# empty. A tuple: one for the layers outside the blocks whose names begin so.
Slot = slice | str | tuple[str, ...]


@dataclass(frozen=True)
class BlockList:
    """What the numbers of a list that people share stand for, in a model of this depth."""

    name: str
    depth: int | None
    slots: tuple[Slot, ...]


@dataclass(frozen=True, eq=False)
class Family:
    id: str
    name: str
    # Runs of whole segments that must all occur, with `N` for numbers. `a|b` is either; `^` ties it to the key's start.
    marks: tuple[str, ...] = ()
    kind: str = "diffusion"
    wins_over: tuple[str, ...] = ()  # the ids of the families whose marks it has too

    stacks: tuple[StackFacts, ...] = ()
    spared: tuple[str, ...] = ()  # runs of segments: linear layers inside blocks that are left out of `@linear`
    honours_scales: bool = True

    spelling: Spelling | None = None  # between diffusers' names and ComfyUI's
    diffusers_modules: Callable[[Collection[str]], dict[str, str]] | None = None  # where no table can tell them
    diffusers_names: bool = False
    in_comfy: InComfy = InComfy.LOADS
    norm_leaf: str = "weight"  # what released files call the weight of a `*_norm` module
    tied: Mapping[str, str] = field(default_factory=dict)  # the end of a key that some files repeat, and its original

    # Where a checkpoint keeps a VAE, or a text encoder of the family with that id.
    checkpoint_prefixes: Mapping[str, str] = field(default_factory=lambda: {"vae": "vae."})
    image_input: str = ""  # the weight that gains input channels in inpainting models
    block_lists: tuple[BlockList, ...] = ()
    with_first_block: tuple[str, ...] = ()  # layers outside the blocks that a list's first number covers too
    with_last_block: tuple[str, ...] = ()

    @property
    def is_known(self) -> bool:
        return bool(self.marks)

    @property
    def is_convertible(self) -> bool:
        """To Comfy Keys can give it ComfyUI's names."""
        return self.diffusers_names and self.spelling is not None

    def spares(self, key: str) -> bool:
        return any(f".{run}." in f".{key}." for run in self.spared)

    def stack(self, name: str) -> StackFacts:
        return facts_for(name, self.stacks)

    def variant(self, id: str, name: str, *marks: str, **changes: Any) -> "Family":
        """This family with further marks. It wins over this one."""
        wins_over = (self.id, *self.wins_over, *changes.pop("wins_over", ()))
        return replace(self, id=id, name=name, marks=(*self.marks, *marks), wins_over=wins_over, **changes)

    def in_diffusers(self, in_comfy: InComfy, *marks: str, **changes: Any) -> "Family":
        """This family under diffusers' names."""
        changes = {"id": f"{self.id}.diffusers", "wins_over": (), "block_lists": (), **changes}
        return replace(self, marks=marks, diffusers_names=True, in_comfy=in_comfy, **changes)

    def __str__(self) -> str:
        return f"{self.name} (diffusers names)" if self.diffusers_names else self.name
