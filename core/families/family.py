"""The shape of what we know about an architecture. Only what keys cannot tell belongs here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from fnmatch import fnmatchcase


class InComfy(Enum):
    LOADS = "loads"
    CONVERTS = "converts"  # renames the keys as it loads, and loses any scales on the way
    FAILS = "fails"  # does not know this spelling


@dataclass(frozen=True)
class PruneRule:
    stacks: str  # a glob over stack names
    refuse: bool  # or only warn
    reason: str


@dataclass(frozen=True)
class Spelling:
    """How diffusers' names become ComfyUI's. `N` stands for a block number."""

    # A module or tensor, and the one or several that it is made of. Several are joined row after row.
    modules: Mapping[str, Sequence[str]]
    swapped_halves: tuple[str, ...] = ()  # modules whose scale and shift change places
    norm_leaf: str = "weight"  # what the weight of a `*_norm` module is called


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    kind: str = "diffusion"
    # Runs of whole segments that must all occur, with `N` for numbers. `a|b` is either; `^` ties it to the key's start.
    marks: tuple[str, ...] = ()
    keep_wide: tuple[str, ...] = ()  # runs of segments: linear layers inside blocks that fp8 should spare
    honours_scales: bool = True
    in_comfy: InComfy = InComfy.LOADS
    diffusers_names: bool = False
    spelling: Spelling | None = None
    prune_rules: tuple[PruneRule, ...] = ()
    first_block_needs: str = ""  # a module that must stay in the first block of a stack that has it there
    paired_stacks: tuple[str, str] | None = None  # the first one's depth must be a multiple of the second's
    # Where a checkpoint keeps a VAE, or a text encoder of the family named.
    checkpoint_prefixes: Mapping[str, str] = field(default_factory=lambda: {"VAE": "vae."})
    image_input: str = ""  # the weight that gains input channels in inpainting models

    @property
    def is_known(self) -> bool:
        return bool(self.marks)

    def keeps_wide(self, key: str) -> bool:
        return any(f".{run}." in f".{key}." for run in self.keep_wide)

    def prune_rule(self, stack: str) -> PruneRule | None:
        return next((rule for rule in self.prune_rules if fnmatchcase(stack, rule.stacks)), None)

    def __str__(self) -> str:
        return f"{self.name} (diffusers names)" if self.diffusers_names else self.name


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
