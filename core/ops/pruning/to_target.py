"""Choosing the blocks to keep from a profile."""

import re

from ...basics.errors import WeightloomError
from ...basics.wording import counted, parse_size, size_text
from ...model.anatomy import Stack
from ...model.profile import Profile
from ...model.state_dict import StateDict


def blocks_for_target(state_dict: StateDict, stack: Stack, profile: Profile | None, target: str) -> list[int]:
    """Drop the blocks of least influence until `target`, a number of blocks or a size, is met."""
    if profile is None:
        raise WeightloomError("`target` needs a `profile` to choose by. Connect Calibrate or Load Profile.")
    if any(facts.divides for facts in stack.component.family.stacks):
        raise WeightloomError(f"{stack.component.family.name} is pruned in whole groups. List them in `keep`.")
    influence = profile.block_influence(state_dict, stack)
    if not influence:
        raise WeightloomError(f"The profile has no measure of {stack.name}. List the blocks in `keep`.")
    count = re.fullmatch(r"([0-9]{1,6})( *blocks?)?", target.strip())
    most_blocks, most_bytes = (
        (int(count[1]), state_dict.nbytes) if count else (stack.depth, parse_size(target, "`target`"))
    )
    if most_blocks > stack.depth:
        raise WeightloomError(f"`target` is the number of blocks to keep, and {stack.name} has only {stack.depth}.")

    kept, nbytes = list(stack.blocks), state_dict.nbytes
    for block in sorted(influence, key=influence.__getitem__):
        if (len(kept) > most_blocks or nbytes > most_bytes) and _is_dispensable(stack, block, kept):
            kept.remove(block)
            nbytes -= sum(state_dict.tensors[key].nbytes for key in stack.blocks[block])
    if len(kept) > most_blocks or nbytes > most_bytes:
        least = f"{counted(len(kept), 'block')}, {size_text(nbytes)}"
        raise WeightloomError(f"`target` {target} cannot be met: the least is {least}. Raise it.")
    return kept


def _is_dispensable(stack: Stack, block: int, kept: list[int]) -> bool:
    """Not if it alone has some tensor, as T5's first block has the position bias."""
    others = {stack.inner(key) for other in kept if other != block for key in stack.blocks[other]}
    return others.issuperset(map(stack.inner, stack.blocks[block]))
