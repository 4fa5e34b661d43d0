"""What is known of a stack of blocks: from its family, or else from how most architectures name theirs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class StackFacts:
    names: str  # globs over stack names, with `|` between them
    is_side: bool = False  # a branch beside the trunk, such as a refiner
    is_late: bool = False  # data passes through it after the other stacks
    is_one_block: bool = False  # people count all of it as one block
    depth_fields: tuple[str, ...] = ()  # the fields of a config that may hold its depth
    depth_list: str = ""  # the field of a config that has an entry for each block
    first_block_needs: str = ""  # a module that only the first block has
    divides: str = ""  # the stack whose depth must be a multiple of this one's
    fixed_because: str = ""  # why it cannot be pruned
    caution: str = ""  # what to know before pruning it; it allows what a later entry would refuse


_DEPTH_FIELDS = ("num_layers", "num_hidden_layers", "n_layers", "n_layer", "encoder_layers", "depth", "num_blocks")
_USUAL = (
    StackFacts("*refiner*|*vace*|*adapter*|*injector*|*connector*|*guidance*|*nerf*", is_side=True),
    StackFacts("*single*|*decoder*", is_late=True),
    StackFacts("*single*", depth_fields=("num_single_layers", "depth_single_blocks")),
    StackFacts("*refiner*", depth_fields=("num_refiner_layers", "n_refiner_layers")),
    StackFacts("*decoder.block", depth_fields=("num_decoder_layers",)),
    StackFacts("*decoder.layers", depth_fields=("decoder_layers", "num_hidden_layers")),
    StackFacts("*", depth_fields=_DEPTH_FIELDS),
)


def facts_for(name: str, known: Sequence[StackFacts], counted: str) -> StackFacts:
    """Collect a stack's facts. Each comes from the first entry that fits the name and states it."""
    entries = [entry for entry in (*known, *_USUAL) if _fits(name, entry.names)]
    facts = {
        it.name: value for entry in reversed(entries) for it in fields(entry) if (value := getattr(entry, it.name))
    }
    default = StackFacts(name, fixed_because="" if _fits(name, counted) else "ComfyUI always builds it at this depth")
    pruning = next((entry for entry in entries if entry.fixed_because or entry.caution), default)
    return replace(StackFacts(**facts), names=name, fixed_because=pruning.fixed_because, caution=pruning.caution)


def _fits(name: str, globs: str) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs.split("|"))
