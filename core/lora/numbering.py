"""A LoRA on a pruned model: its modules must reach the blocks that they were trained on."""

from dataclasses import replace

from ..basics.report import Report
from ..basics.wording import counted
from ..model.anatomy import Stack
from ..model.anatomy.lora_names import ModuleName, lora_stacks, with_number
from ..model.renumbering import are_misaligned, history, renumbering_of
from ..model.state_dict import StateDict
from .adapters import Adapter
from .targets import Targets


def renumbered_for(
    model: StateDict, lora: StateDict, adapters: list[Adapter], targets: Targets, report: Report
) -> list[Adapter]:
    """The adapters under the model's block numbers. Where it is unclear which numbers they go by, it warns."""
    for name in lora_stacks(it.module.spelled for it in adapters) if model.renumbered or lora.renumbered else ():
        places = lora_stacks(it.module.spelled for it in adapters).get(name, {})
        if (stack := _counterpart(model, places, targets)) is None:
            continue
        ours, theirs = renumbering_of(model.renumbered, stack.name), renumbering_of(lora.renumbered, name)
        blocks = {module: int(module[place]) for module, place in places.items()}
        if ours and not theirs and len(ours.kept) <= max(blocks.values()) < ours.depth:  # so it is for the whole model
            numbers = {original: number for number, original in enumerate(ours.kept)}
            moved = {
                it: with_number(it, places[it], numbers[block]) for it, block in blocks.items() if block in numbers
            }
            adapters = [
                replace(it, module=ModuleName.of(moved.get(it.module.spelled, it.module.spelled)))
                for it in adapters
                if it.module.spelled in moved or it.module.spelled not in blocks
            ]
            gone = counted(len(blocks) - len(moved), "module")
            report.add("Followed", f"{stack.bare_name} was {ours}; left out: {gone} of the dropped blocks")
        elif are_misaligned(ours, theirs, blocks.values()):
            report.warn(
                f"{history(stack.bare_name, {model.name: ours, lora.name: theirs})}. Unless the LoRA was made for "
                "that numbering, it lands on the wrong blocks: bake first, then prune, or prune both with the same "
                "`keep`."
            )
    return adapters


def _counterpart(model: StateDict, places: dict[str, slice], targets: Targets) -> Stack | None:
    """The model's stack that a LoRA's stands for, whatever each is called. Every stack has a block 0."""
    for module, place in places.items():
        for target in targets.find(ModuleName.of(with_number(module, place, 0)), is_bias=False)[:1]:
            holding = [stack for stack in model.anatomy.stacks if target.key in stack.blocks.get(0, ())]
            depth = len(lora_stacks([module[: place.stop + 1]]))  # 1 for an outer stack, 2 for one inside it
            if holding:
                return holding[min(depth, len(holding)) - 1]
    return None
