from bisect import bisect_right
from collections.abc import Callable, Sequence

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, ranges_text, require_choice, shape_text, some
from ...model.anatomy import Stack
from ...model.block_map import BlockMap
from ...model.loadability import comfy_warnings, require_loadable_layers, warn_if_unknown
from ...model.profile import Profile
from ...model.renumbering import after_pruning, is_ascending
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ..cast import report_size
from ..merging.weighted import weighted_sum
from .configs import follow_prune
from .keep_list import keep_by_stack, named_twice
from .lora import prune_lora
from .stacks import choose_stack, kept_blocks
from .to_target import Kept, blocks_for_target

# The shares of a kept block and of those dropped into it, in order, by how many there are in all.
DROPPED: dict[str, Callable[[int], list[float]]] = {
    "remove": lambda count: [1.0] + [0.0] * (count - 1),
    "average": lambda count: [1 / count] * count,
    "fold": lambda count: [0.5 ** (count - max(position, 1)) for position in range(count)],
}


def prune(
    state_dict: StateDict,
    keep: str | Sequence[int] = "",
    stack: str = "",
    dropped: str = "remove",
    profile: Profile | None = None,
    target: str = "",
    as_listed: bool = False,
    *,
    label: str = "Prune",
) -> StateDict:
    """Keep the listed blocks and renumber them. Or let a profile choose for a target.

    `keep` is a list such as `0-2,4` for `stack`, or one `stack: blocks` a line. With `as_listed`, it may repeat
    blocks and change their order.
    """
    require_choice("dropped", dropped, DROPPED)
    keep = keep if isinstance(keep, str) else ",".join(map(str, keep))
    if state_dict.anatomy.of_kind("lora"):
        return prune_lora(state_dict, keep_by_stack(keep, stack), dropped, as_listed)
    report, kept = Report(), {}
    if target.strip() and not keep.strip():
        for_target = kept_for_target(state_dict, stack, profile, target, dropped, report)
        kept = {it.name: blocks for it, blocks in for_target.items()}
        lists = ((f"{name}: " if len(kept) > 1 else "") + ranges_text(blocks) for name, blocks in kept.items())
        report.rows.insert(0, ("Chose", f"keep = {'; '.join(lists)}"))
    else:
        for name, text in keep_by_stack(keep, stack):
            if (chosen := choose_stack(state_dict, name)).name in kept:
                raise named_twice(chosen.name)
            kept[chosen.name] = kept_blocks(text, chosen, state_dict, as_listed)
    if target.strip() and keep.strip():
        report.warn("`keep` is filled in, so `target` is not used. Empty `keep` to let the profile choose.")

    result = _all_pruned(state_dict, kept, dropped, label, report)
    require_loadable_layers(result, state_dict)
    report.add("Parameters", f"{state_dict.parameters:,} -> {result.parameters:,}")
    report_size(report, state_dict, result)
    report.warnings += comfy_warnings(result)
    return result.edited(report, profile, after="Prune")


def kept_for_target(
    state_dict: StateDict, stack: str, profile: Profile | None, target: str, dropped: str, report: Report
) -> Kept:
    def trial(kept: Kept) -> StateDict:
        return _all_pruned(state_dict, {it.name: blocks for it, blocks in kept.items()}, dropped, "Prune", Report())

    return blocks_for_target(state_dict, stack, profile, target, trial, report)


def _all_pruned(
    state_dict: StateDict, kept: dict[str, list[int]], dropped: str, label: str, report: Report
) -> StateDict:
    for name in sorted(kept, key=lambda name: -name.count(".")):  # inner stacks first, while their names still hold
        state_dict = _pruned(state_dict, choose_stack(state_dict, name), kept[name], dropped, label, report)
    return state_dict


def _pruned(
    state_dict: StateDict, stack: Stack, kept: list[int], dropped: str, label: str, report: Report
) -> StateDict:
    report.add("Stack", f"{stack.name}: {stack.depth} -> {counted(len(kept), 'block')}")
    gone = [block for block in stack.blocks if block not in kept]
    report.add("Dropped", f"{ranges_text(gone)} ({dropped})" if gone else "nothing")
    is_rearranged = not is_ascending(kept)
    if gone or is_rearranged:
        _check_family(state_dict, stack, kept, report)
    if is_rearranged:
        _check_order(state_dict, stack, kept, dropped, report)

    absorbed: dict[int, list[int]] = {block: [] for block in kept}
    if dropped != "remove":
        for block in gone:
            absorbed[kept[max(bisect_right(kept, block) - 1, 0)]].append(block)
    blocks = BlockMap.keeping(kept)
    block_of, tensors = state_dict.anatomy.numbers[stack.name], {}
    for key, tensor in state_dict.tensors.items():
        if key not in block_of:
            tensors[key] = tensor
            continue
        for number in blocks.new_numbers(block_of[key]):
            mixed = _absorb(state_dict, stack, key, absorbed[block_of[key]], dropped, label)
            tensors[stack.key(number, stack.inner(key))] = mixed

    metadata, side_files = follow_prune(state_dict, stack, blocks, report)
    result = state_dict.edited(report, tensors=tensors, metadata=metadata, side_files=side_files)
    if kept == list(range(depth := max(stack.blocks) + 1)):
        return result
    return result.with_provenance(renumbered=after_pruning(result.provenance.renumbered, stack.name, blocks, depth))


def _check_family(state_dict: StateDict, stack: Stack, kept: list[int], report: Report) -> None:
    family, facts = stack.component.family, stack.facts
    if facts.fixed_because:
        raise WeightloomError(
            f"{stack.bare_name} of {family.name} ({state_dict.name}) cannot be pruned: {facts.fixed_because}. "
            "To make it smaller, use Quantize or Cast."
        )
    if facts.caution:
        report.warn(f"{family.name}: {facts.caution}.")
    warn_if_unknown(state_dict, {stack.component}, "that ComfyUI builds it at another depth", report)
    surviving = {stack.inner(key) for block in kept for key in stack.blocks[block]}
    lost = [key for keys in stack.blocks.values() for key in keys if stack.inner(key) not in surviving]
    if needed := [key for key in lost if facts.first_block_needs in stack.inner(key).split(".")[:-1]]:
        raise WeightloomError(f"{family.name} needs {needed[0]}, which no kept block has. Add block 0 to `keep`.")
    if lost:
        report.warn(f"No kept block has a tensor like {some(lost)}. If the model needs it, keep that block.")


def _check_order(state_dict: StateDict, stack: Stack, kept: list[int], dropped: str, report: Report) -> None:
    """For a list that repeats blocks or changes their order."""

    def shapes(block: int) -> dict[str, tuple[int, ...]]:
        return {stack.inner(key): state_dict.tensors[key].shape for key in stack.blocks[block]}

    if dropped != "remove":
        raise WeightloomError(f"`{dropped}` needs the blocks in order, each once. Set `dropped` to `remove`.")
    for end, place, others in ((min(stack.blocks), "first", kept[1:]), (max(stack.blocks), "last", kept[:-1])):
        if end in others and stack.depth > 2 and all(shapes(end) != shapes(it) for it in stack.blocks if it != end):
            raise WeightloomError(
                f"Block {end} of {stack.name} is built unlike the others, and works only as the {place} one. List it "
                "there alone in `keep`."
            )
    report.add("Order", ranges_text(kept))
    if len(kept) == stack.depth:
        report.add("Same depth", "a profile is taken to be of the old order, so Calibrate the model before this Prune")


def _absorb(state_dict: StateDict, stack: Stack, key: str, blocks: list[int], dropped: str, label: str) -> LazyTensor:
    tensors = state_dict.tensors
    others = [other for block in blocks if (other := stack.key(block, stack.inner(key))) in tensors]
    if not others or key not in state_dict.anatomy.learned:
        return tensors[key]
    for other in others:
        if tensors[other].shape != tensors[key].shape:
            raise WeightloomError(
                f"{other} is {shape_text(tensors[other].shape)} and {key} is {shape_text(tensors[key].shape)}, so "
                f"`{dropped}` cannot mix them. Set `dropped` to `remove`, or keep both blocks."
            )
    return weighted_sum(tensors[key], [tensors[name] for name in others], DROPPED[dropped](1 + len(others)), label)
