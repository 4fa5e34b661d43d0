"""Pruning a LoRA with the same `keep` as its model. It may lack blocks, and kohya writes no dots."""

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, ranges_text, some
from ...lora.strength import after_renaming
from ...model.anatomy.lora_names import ModuleName, lora_stacks
from ...model.block_map import BlockMap
from ...model.lora_outline import native_stacks
from ...model.renumbering import after_pruning
from ...model.state_dict import StateDict
from .keep_list import named_twice, parse_keep

_SIBLINGS = ("single_", "double_", "vace_")  # `vace_blocks` is another stack than `blocks`


def prune_lora(lora: StateDict, keep: list[tuple[str, str]], dropped: str, as_listed: bool) -> StateDict:
    """Drop and renumber a LoRA's blocks. `keep` pairs each stack's name with its list; the LoRA may lack some."""
    if dropped != "remove":
        raise WeightloomError(f"{lora.name} is a LoRA, whose factors cannot be mixed. Set `dropped` to `remove`.")
    stacks = list(lora.anatomy.numbers)
    report, lists = Report(), {}
    listing = f"{lora.name} has the stacks {some(stacks, 40)}"
    for name, text in keep:
        found = _named(stacks, name) or [it for it, native in native_stacks(lora).items() if native == name.strip()]
        if len(found) > 1 or not (found or name.strip()):
            raise WeightloomError(f"{listing}. Name one in `keep` or `stack`, or do not prune it.")
        if not found:
            report.warn(f"{listing}, and no {name}, so that list is not used.")
        elif found[0] in lists:
            raise named_twice(name)
        else:
            lists[found[0]] = [block for run in parse_keep(text, listing, as_listed) for block in run]
    if not lists:
        raise WeightloomError(f"{listing}. Name one in `keep` or `stack`, or do not prune it.")
    result = lora
    for name in sorted(lists, key=len, reverse=True):  # inner stacks first, while their names still hold
        result = _pruned(result, name, lists[name], report)
    report.add("Parameters", f"{lora.parameters:,} -> {result.parameters:,}")
    return result


def _named(stacks: list[str], name: str) -> list[str]:
    wanted = ModuleName.of(name.strip()).canonical
    if wanted in stacks:
        return [wanted]
    return [it for it in stacks if it.endswith(wanted) and not (wanted and it.removesuffix(wanted).endswith(_SIBLINGS))]


def _pruned(lora: StateDict, stack: str, kept: list[int], report: Report) -> StateDict:
    blocks, places = BlockMap.keeping(kept), lora_stacks(lora.tensors).get(stack, {})
    moves = [(old, new) for old in lora.tensors for new in blocks.new_names(old, places.get(old))]
    tensors = {new: lora.tensors[old] for old, new in moves}
    if not tensors:
        raise WeightloomError(f"{lora.name} changes none of the kept blocks, so nothing of it is left. Leave it out.")
    gone = sorted({int(key[place]) for key, place in places.items()} - set(kept))
    report.add("Stack", f"{stack} of a LoRA, renumbered for {counted(len(kept), 'block')}")
    report.add("Dropped", ranges_text(gone) or "nothing")
    records = after_pruning(lora.provenance.renumbered, stack, blocks, 0)
    return after_renaming(lora, lora.edited(report, tensors=tensors).with_provenance(renumbered=records), dict(moves))
