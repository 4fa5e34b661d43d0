"""A LoRA on a pruned model: its modules must reach the blocks that they were trained on."""

from collections.abc import Collection
from dataclasses import replace

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted
from ..model.anatomy import Stack
from ..model.anatomy.lora_names import ModuleName, lora_stacks, with_number
from ..model.block_map import BlockMap
from ..model.renumbering import Renumbering, are_misaligned, history
from ..model.state_dict import StateDict
from .adapters import Adapter
from .targets import Targets


def renumbered_for(
    model: StateDict, lora: StateDict, adapters: list[Adapter], targets: Targets, is_forced: bool, report: Report
) -> list[Adapter]:
    """Give the adapters the model's block numbers. With `is_forced`, ambiguous numbers stay as they are."""
    if not (model.provenance.renumbered or lora.provenance.renumbered):
        return adapters
    for name in lora_stacks(it.module.spelled for it in adapters):
        places = lora_stacks(it.module.spelled for it in adapters).get(name, {})
        if (stack := _counterpart(model, places, targets)) is None:
            continue
        ours, theirs = model.provenance.renumbered.get(stack.name), lora.provenance.renumbered.get(name)
        blocks = [int(module[place]) for module, place in places.items()]
        past = history(stack.bare_name, {model.name: ours, lora.name: theirs})
        if theirs and theirs.depth:
            if not _is_pruned_alike(stack, ours, theirs, adapters):
                raise WeightloomError(
                    f"{lora.name} was made for a model {theirs} in {stack.bare_name}, but {model.name} was "
                    f"{ours or 'not pruned'}. Prune the whole model with that `keep`, then bake."
                )
        elif (to_model := _map_to_model(stack, ours, theirs, blocks)) is None:
            doubt = f"{past}, and nothing tells which numbering {lora.name} goes by."
            if not is_forced:
                raise WeightloomError(
                    f"{doubt} If it is for the whole model, bake first, then prune. If it was trained on this pruned "
                    "model, turn `allow_unmatched` on."
                )
            report.warn(f"{doubt} It is taken to be for this pruned model.")
        elif any(to_model.new_numbers(block) != [block] for block in blocks):
            adapters = [
                replace(it, module=ModuleName.of(module))
                for it in adapters
                for module in to_model.new_names(it.module.spelled, places.get(it.module.spelled))
            ]
            gone = counted(sum(not to_model.new_numbers(block) for block in blocks), "module")
            report.add("Followed", f"{past}; left out: {gone} of the dropped blocks")
    return adapters


def _is_pruned_alike(stack: Stack, ours: Renumbering | None, theirs: Renumbering, adapters: list[Adapter]) -> bool:
    """True if the model was pruned like the one that the LoRA was made on. Repair's LoRA needs an exact match."""
    if ours is None:  # a pickle has no place for the record
        return stack.depth == len(theirs.kept)
    is_repair = any("diff" in it.parts and len(it.shape or ()) == 2 for it in adapters)
    return ours.depth == theirs.depth and (ours.kept if is_repair else ours.kept[: len(theirs.kept)]) == theirs.kept


def _map_to_model(
    stack: Stack, ours: Renumbering | None, theirs: Renumbering | None, blocks: Collection[int]
) -> BlockMap | None:
    """The map from the LoRA's block numbers to the model's. None if that cannot be told."""
    in_model = ours.kept if ours else range(max(stack.blocks) + 1)
    if theirs and (ours or max(theirs.kept) in in_model):
        return BlockMap.between(theirs.kept, in_model)
    if ours and len(ours.kept) <= max(blocks) < ours.depth:  # so it is for the whole model
        return BlockMap.keeping(ours.kept)
    if ours and max(blocks) + 1 == ours.depth < len(ours.kept):  # it ends where the model did before it grew
        return BlockMap.keeping(ours.kept)
    is_for_the_grown = ours is not None and ours.depth <= max(blocks) < len(ours.kept)
    is_plain = stack.depth == len(theirs.kept) if theirs else is_for_the_grown or not are_misaligned(ours, None, blocks)
    return BlockMap({block: block for block in blocks}) if is_plain else None


def _counterpart(model: StateDict, places: dict[str, slice], targets: Targets) -> Stack | None:
    """Find the model's stack for one of a LoRA's, by looking up block 0, which every stack has."""
    for module, place in places.items():
        if found := targets.find(ModuleName.of(with_number(module, place, 0)), is_bias=False):
            holding = [stack for stack in model.anatomy.stacks if found[0].key in stack.blocks.get(0, ())]
            depth = len(lora_stacks([module[: place.stop + 1]]))  # 1 for an outer stack, 2 for one inside it
            if holding:
                return holding[min(depth, len(holding)) - 1]
    return None
