"""Finding the stack and the blocks that the user named."""

from collections.abc import Sequence

from ...basics.errors import WeightloomError
from ...basics.wording import ranges_text, some
from ...model.anatomy import Stack
from ...model.state_dict import StateDict
from .keep_list import parse_keep


def choose_stack(state_dict: StateDict, name: str) -> Stack:
    """Find a stack by its full name, or by its last segments if those fit only one."""
    stacks, name = state_dict.anatomy.stacks, name.strip().strip(".")
    found = [stack for stack in stacks if name in (stack.name, stack.bare_name)]
    found = found or [stack for stack in stacks if not name or stack.name.endswith(f".{name}")]
    found = found or [stack for stack in stacks if name.endswith(f"diffusion_model.{stack.bare_name}")]
    if len(found) == 1:
        return found[0]
    if not stacks:
        raise WeightloomError(f"{state_dict.name} has no numbered, repeated blocks to prune. Inspect lists its keys.")
    problem = "has several stacks" if found else f"has no stack `{name}`"
    raise WeightloomError(
        f"{state_dict.name} {problem}. Click its blocks, or name one in `keep` or `stack`: {listing(found or stacks)}."
    )


def listing(stacks: Sequence[Stack]) -> str:
    return some([f"{stack.name} (blocks {ranges_text(stack.blocks)})" for stack in stacks], 40)


def kept_blocks(keep: str, stack: Stack, state_dict: StateDict, as_listed: bool) -> list[int]:
    ranges = parse_keep(keep, f"{state_dict.name} has {listing(state_dict.anatomy.stacks)}", as_listed)
    for run in ranges:
        if run[0] not in stack.blocks or run[-1] not in stack.blocks:
            raise WeightloomError(
                f"`keep` has `{ranges_text(run)}`, but {stack.name} of {state_dict.name} is numbered "
                f"{ranges_text(stack.blocks)}. Blocks count from 0, and a range includes both ends."
            )
    return [block for run in ranges for block in run if block in stack.blocks]
