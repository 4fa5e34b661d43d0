"""A LoRA on a pruned model: its modules must reach the blocks that they were trained on."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted
from ..model.anatomy import Stack
from ..model.anatomy.lora_names import ModuleName, lora_stacks, with_number
from ..model.renumbering import Renumbering, are_misaligned, history, renumbering_of
from ..model.state_dict import StateDict
from .adapters import Adapter
from .targets import Targets


def renumbered_for(
    model: StateDict, lora: StateDict, adapters: list[Adapter], targets: Targets, is_forced: bool, report: Report
) -> list[Adapter]:
    """The adapters under the model's block numbers. With `is_forced`, numbers that are unclear stand as they are."""
    for name in lora_stacks(it.module.spelled for it in adapters) if model.renumbered or lora.renumbered else ():
        places = lora_stacks(it.module.spelled for it in adapters).get(name, {})
        if (stack := _counterpart(model, places, targets)) is None:
            continue
        ours, theirs = renumbering_of(model.renumbered, stack.name), renumbering_of(lora.renumbered, name)
        blocks = {module: int(module[place]) for module, place in places.items()}
        past = history(stack.bare_name, {model.name: ours, lora.name: theirs})
        if theirs and theirs.depth:
            if not _is_pruned_alike(stack, ours, theirs, adapters):
                raise WeightloomError(
                    f"{lora.name} was made for a model {theirs} in {stack.bare_name}, but {model.name} was "
                    f"{ours or 'not pruned'}. Prune the whole model with that `keep`, then bake."
                )
        elif (numbers := _new_numbers(stack, ours, theirs, blocks.values())) is None:
            doubt = f"{past}, and nothing tells which numbering {lora.name} goes by."
            if not is_forced:
                raise WeightloomError(
                    f"{doubt} If it is for the whole model, bake first, then prune. If it was trained on this pruned "
                    "model, turn `allow_unmatched` on."
                )
            report.warn(f"{doubt} It is taken to be for this pruned model.")
        elif any(numbers.get(block) != block for block in blocks.values()):
            moved = {it: with_number(it, places[it], numbers[old]) for it, old in blocks.items() if old in numbers}
            adapters = _moved(adapters, moved, blocks.keys() - moved.keys())
            gone = counted(len(blocks) - len(moved), "module")
            report.add("Followed", f"{past}; left out: {gone} of the dropped blocks")
    return adapters


def _is_pruned_alike(stack: Stack, ours: Renumbering | None, theirs: Renumbering, adapters: list[Adapter]) -> bool:
    """For a LoRA that Repair or Extract made on a pruned model. Repair's also makes up for the blocks after its own."""
    if ours is None:  # a pickle has no place for the record
        return stack.depth == len(theirs.kept)
    is_repair = any("diff" in it.parts and len(it.shape or ()) == 2 for it in adapters)
    return ours.depth == theirs.depth and (ours.kept if is_repair else ours.kept[: len(theirs.kept)]) == theirs.kept


def _new_numbers(
    stack: Stack, ours: Renumbering | None, theirs: Renumbering | None, blocks: Collection[int]
) -> dict[int, int] | None:
    """The model's number for each of the LoRA's blocks that it still has. None if that cannot be told."""
    in_model = {original: number for number, original in enumerate(ours.kept if ours else range(max(stack.blocks) + 1))}
    if theirs and (ours or theirs.kept[-1] in in_model):
        return {block: in_model[original] for block, original in enumerate(theirs.kept) if original in in_model}
    if ours and len(ours.kept) <= max(blocks) < ours.depth:  # so it is for the whole model
        return in_model
    is_plain = stack.depth == len(theirs.kept) if theirs else not are_misaligned(ours, None, blocks)
    return {block: block for block in blocks} if is_plain else None


def _moved(adapters: list[Adapter], moved: Mapping[str, str], gone: Collection[str]) -> list[Adapter]:
    return [
        replace(it, module=ModuleName.of(moved.get(it.module.spelled, it.module.spelled)))
        for it in adapters
        if it.module.spelled not in gone
    ]


def _counterpart(model: StateDict, places: dict[str, slice], targets: Targets) -> Stack | None:
    """The model's stack that a LoRA's stands for, whatever each is called. Every stack has a block 0."""
    for module, place in places.items():
        for target in targets.find(ModuleName.of(with_number(module, place, 0)), is_bias=False)[:1]:
            holding = [stack for stack in model.anatomy.stacks if target.key in stack.blocks.get(0, ())]
            depth = len(lora_stacks([module[: place.stop + 1]]))  # 1 for an outer stack, 2 for one inside it
            if holding:
                return holding[min(depth, len(holding)) - 1]
    return None
