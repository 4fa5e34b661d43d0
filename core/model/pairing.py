"""Two models of which one or both were pruned: like blocks must meet."""

from ..basics.report import Report
from .anatomy import Stack
from .renumbering import Renumbering, are_misaligned, history, renumbering_of
from .state_dict import StateDict


def by_original_numbers(
    first: StateDict, other: StateDict, matches: dict[str, str], names: tuple[str, str], report: Report
) -> dict[str, str]:
    """`matches`, with blocks paired by their numbers before pruning. Where those are unclear, it warns."""
    matches = dict(matches)
    outermost = {block.stack for block in first.anatomy.blocks}
    for ours in first.anatomy.stacks:
        if (theirs := _counterpart(ours, other, matches)) is None:
            continue
        records = renumbering_of(first.renumbered, ours.name), renumbering_of(other.renumbered, theirs.name)
        pruned = history(ours.bare_name, dict(zip(names, records, strict=True)))
        if pairs := _pairs(ours, theirs, *records):
            _pair_anew(matches, ours, theirs, pairs, other)
            report.add("Followed", f"{pruned}, so blocks are paired by their original numbers")
        elif are_misaligned(*records, ours.blocks.keys() & theirs.blocks.keys()):
            report.warn(
                f"{pruned}. Blocks are paired by their new numbers, so unlike blocks may meet: "
                "prune afterwards, or prune both with the same `keep`."
            )
        elif ours.depth != theirs.depth and ours in outermost:
            report.warn(
                f"{ours.bare_name} has {ours.depth} blocks in {names[0]} and {theirs.depth} in {names[1]}. "
                "They are paired by number, which is wrong if one was pruned: merge first, then prune."
            )
    return matches


def _counterpart(ours: Stack, other: StateDict, matches: dict[str, str]) -> Stack | None:
    for block, keys in ours.blocks.items():
        for key in filter(matches.__contains__, keys):
            holding = [it for it in other.anatomy.stacks if matches[key] in it.blocks.get(block, ())]
            return next((it for it in holding if it.inner(matches[key]).count(".") == ours.inner(key).count(".")), None)
    return None


def _pairs(ours: Stack, theirs: Stack, one: Renumbering | None, other: Renumbering | None) -> dict[int, int]:
    """Our blocks with theirs, if both began equally deep and one has all that the other kept, and more."""
    our_past, their_past = (
        record or Renumbering(stack.name, tuple(range(max(stack.blocks) + 1)), max(stack.blocks) + 1)
        for stack, record in ((ours, one), (theirs, other))
    )
    our_kept, their_kept = set(our_past.kept), set(their_past.kept)
    if our_past.depth != their_past.depth or not (our_kept < their_kept or their_kept < our_kept):
        return {}
    their_number = {original: number for number, original in enumerate(their_past.kept)}
    return {number: their_number[it] for number, it in enumerate(our_past.kept) if it in their_number}


def _pair_anew(matches: dict[str, str], ours: Stack, theirs: Stack, pairs: dict[int, int], other: StateDict) -> None:
    block_of = {key: block for block, keys in ours.blocks.items() for key in keys}
    spelling = {ours.inner(key): theirs.inner(matches.pop(key)) for key in block_of if key in matches}
    for key, block in block_of.items():
        inner = spelling.get(ours.inner(key), ours.inner(key))
        if block in pairs and (partner := theirs.key(pairs[block], inner)) in other.tensors:
            matches[key] = partner
