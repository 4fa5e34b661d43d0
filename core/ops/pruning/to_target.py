"""Choosing the blocks to keep from a profile."""

import re
from collections.abc import Callable, Mapping

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, size_text
from ...model.anatomy import Stack
from ...model.profile import Profile
from ...model.state_dict import StateDict
from .size_target import SizeTarget
from .stacks import choose_stack

Kept = dict[Stack, list[int]]
BlockId = tuple[Stack, int]
Pruned = Callable[[Kept], StateDict]  # the model with only those blocks


def blocks_for_target(
    state_dict: StateDict, stack: str, profile: Profile | None, target: str, pruned: Pruned, report: Report
) -> Kept:
    """Drop the blocks of least influence until `target`, a number or a share of blocks or a size, is met."""
    if profile is None:
        raise WeightloomError("`target` needs a `profile` to choose by. Connect Calibrate or Load Profile.")
    stacks = _stacks(state_dict, stack)
    if any(facts.divides for facts in stacks[0].component.family.stacks):
        raise WeightloomError(f"{stacks[0].component.family.name} is pruned in whole groups. List them in `keep`.")
    names = " and ".join(it.name for it in stacks)
    influence = {
        (it, block): value for it in stacks for block, value in profile.block_influence(state_dict, it).items()
    }
    if not influence:
        raise WeightloomError(f"The profile has no measure of {names}. List the blocks in `keep`.")
    if not (count := re.fullmatch(r"([0-9]{1,6}) *(?:blocks?|(%))?", target.strip())):
        return _for_size(state_dict, stacks, influence, SizeTarget.of(target), pruned, report)
    depth = sum(it.depth for it in stacks)
    wanted = int(count[1]) * depth // 100 if count[2] else int(count[1])
    if wanted > depth:
        raise WeightloomError(f"`target` is the number of blocks to keep, and {names} has only {depth}.")
    kept = _dropping(stacks, influence, lambda kept: _count(kept) <= wanted)
    if _count(kept) > wanted:
        raise WeightloomError(
            f"`target` {target} cannot be met: the least is {counted(_count(kept), 'block')}. Raise it."
        )
    return kept


def _stacks(state_dict: StateDict, name: str) -> list[Stack]:
    """The named stack, or with no name, all the main stacks that can be pruned."""
    trunk = dict.fromkeys(block.stack for block in state_dict.anatomy.trunk if not block.stack.facts.fixed_because)
    return list(trunk) if trunk and not name.strip() else [choose_stack(state_dict, name)]


def _for_size(
    state_dict: StateDict,
    stacks: list[Stack],
    influence: Mapping[BlockId, float],
    target: SizeTarget,
    pruned: Pruned,
    report: Report,
) -> Kept:
    sizes = target.sizes(state_dict)
    whole = sum(sizes.values())
    of_block = {(it, block): sum(sizes[key] for key in keys) for it in stacks for block, keys in it.blocks.items()}
    typical = {it: sum(of_block[it, block] for block in it.blocks) / it.depth for it in stacks}

    def nbytes(kept: Kept) -> int:
        return whole - sum(size for (stack, block), size in of_block.items() if block not in kept[stack])

    worth = {place: value / typical[place[0]] for place, value in influence.items()}
    advice = target.advice(state_dict) if whole > target.room else ""

    def fitting(room: int) -> Kept:
        kept = _dropping(stacks, worth, lambda kept: nbytes(kept) <= room)
        for stack, block in sorted(worth, key=worth.__getitem__, reverse=True):  # a large block may have made room
            if block not in kept[stack] and nbytes(kept) + of_block[stack, block] <= room:
                kept[stack] = sorted([*kept[stack], block])
        return kept

    room = target.room
    while True:
        kept = fitting(room)
        # Blocks grow if others are mixed into them, and some formats treat the first blocks better.
        if (size := sum(target.sizes(pruned(kept)).values())) <= target.room:
            break
        if nbytes(kept) > room:
            least = f"{counted(_count(kept), 'block')}, {size_text(size)}"
            raise WeightloomError(
                f"`target` {size_text(target.nbytes)} cannot be met: the least is {least}. Raise it. {advice}".strip()
            )
        room = nbytes(kept) - 1
    report.add("File", f"about {size_text(size)}" + (f", once it is in {target.format}" if target.format else ""))
    if advice:
        report.warn(advice)
    return kept


def _dropping(stacks: list[Stack], worth: Mapping[BlockId, float], is_enough: Callable[[Kept], bool]) -> Kept:
    kept = {stack: list(stack.blocks) for stack in stacks}
    for stack, block in sorted(worth, key=worth.__getitem__):
        if not is_enough(kept) and _is_dispensable(stack, block, kept[stack]):
            kept[stack].remove(block)
    return kept


def _count(kept: Kept) -> int:
    return sum(map(len, kept.values()))


def _is_dispensable(stack: Stack, block: int, kept: list[int]) -> bool:
    """False if no other kept block has one of its tensors, as only T5's first block has the position bias."""
    others = {stack.inner(key) for other in kept if other != block for key in stack.blocks[other]}
    return others.issuperset(map(stack.inner, stack.blocks[block]))
