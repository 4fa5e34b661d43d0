"""The type of a table between diffusers' names and ComfyUI's, and helpers for writing one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

Shapes = Mapping[str, tuple[int, ...]]  # of a model's tensors, by key without the prefix


@dataclass(frozen=True)
class Spelling:
    """How diffusers' names become ComfyUI's. `N` stands for a block number."""

    # A module or tensor, and the one or several that it is made of. Several are joined row after row.
    modules: Mapping[str, Sequence[str]]
    swapped_halves: tuple[str, ...] = ()  # modules whose scale and shift change places
    row_shares: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the pieces, where they are not equal
    unused: tuple[str, ...] = ()  # keys of single files that diffusers has no place for, and no need of


# For a family whose table depends on the model. It is given the shapes under either library's names.
SpellingRule = Callable[[Shapes], Spelling]


def same(*names: str) -> dict[str, Sequence[str]]:
    """Table entries for modules that have the same name in both spellings."""
    return {name: name for name in names}


def within(native: str, diffusers: str, modules: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
    """Nest a table under a parent module, whose name is given in both spellings."""
    return {
        f"{native}.{target}": tuple(f"{diffusers}.{name}" for name in ([names] if isinstance(names, str) else names))
        for target, names in modules.items()
    }


def qkv(attention: str) -> tuple[str, ...]:
    return tuple(f"{attention}.to_{letter}" for letter in "qkv")
