"""Pruning a LoRA with the same `keep` as its model. It may lack blocks, and kohya writes no dots."""

from ...anatomy.lora_names import flat_name, lora_stacks, with_number
from ...errors import WeightloomError
from ...renumbering import after_pruning
from ...report import Report
from ...state_dict import StateDict
from ...wording import counted, ranges_text, some
from .keep_list import parse_keep

_SIBLINGS = ("single_", "double_", "vace_")  # `vace_blocks` is another stack than `blocks`


def prune_lora(lora: StateDict, keep: str, stack: str, dropped: str) -> StateDict:
    if dropped != "remove":
        raise WeightloomError(f"{lora.name} is a LoRA, whose factors cannot be mixed. Set `dropped` to `remove`.")
    stacks = lora_stacks(lora.tensors)
    listing = f"{lora.name} has the stacks {some(stacks, 40)}"
    wanted = flat_name(stack.strip())[0]
    found = [name for name in stacks if name == wanted] or [
        name
        for name in stacks
        if name.endswith(wanted) and not (wanted and name.removesuffix(wanted).endswith(_SIBLINGS))
    ]
    if len(found) != 1:
        raise WeightloomError(f"{listing}. Set `stack` to one of them, or do not prune it.")

    numbers = {block: new for new, block in enumerate(block for run in parse_keep(keep, listing) for block in run)}
    places, tensors = stacks[found[0]], {}
    for key, tensor in lora.tensors.items():
        if key not in places:
            tensors[key] = tensor
        elif (block := int(key[places[key]])) in numbers:
            tensors[with_number(key, places[key], numbers[block])] = tensor
    if not tensors:
        raise WeightloomError(f"{lora.name} changes none of the kept blocks, so nothing of it is left. Leave it out.")
    gone = sorted({int(key[place]) for key, place in places.items()} - numbers.keys())
    report = Report([("Stack", f"{found[0]} of a LoRA, renumbered for {counted(len(numbers), 'block')}")])
    report.add("Dropped", ranges_text(gone) or "nothing")
    result = lora.edited(report, tensors=tensors, renumbered=after_pruning(lora.renumbered, found[0], list(numbers), 0))
    report.add("Parameters", f"{lora.parameters:,} -> {result.parameters:,}")
    return result
