"""Lines up two models key by key. After pruning, blocks are paired by their original numbers or not at all."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..basics.errors import WeightloomError
from ..basics.report import Report
from .anatomy import Stack
from .block_map import BlockMap
from .matching import match_keys, pair_components
from .renumbering import ENTRY, Renumbering, are_misaligned, history
from .state_dict import StateDict
from .tensor import LazyTensor

_FORGET = f"send the pruned model through Metadata, with `{ENTRY}` in `remove`"


@dataclass(frozen=True)
class BlockPairs:
    """How the blocks of a stack pair up with those of its counterpart in another model."""

    blocks: BlockMap | None = None  # from theirs to ours; None if equal numbers belong together
    history: str = ""  # how either was pruned
    fault: str = ""  # why the pairs cannot be known, with a remedy

    @property
    def followed(self) -> str:
        return f"{self.history}, so blocks are paired by their original numbers"


class Alignment:
    """Finds the other model's tensor for each key of the first, whatever their prefixes, spellings and pruning."""

    def __init__(self, first: StateDict, other: StateDict, names: tuple[str, str]) -> None:
        """`names` are what messages call the two."""
        self._first, self._other = first, other
        self.components = pair_components(first, other)
        self.matches = match_keys(first, other, self.components)  # for each key of the first, its name in the other
        self.report = Report()  # a row for each stack whose blocks were paired by their original numbers
        self._faults: dict[str, str] = {}  # by the first's keys whose partners cannot be known
        for ours in first.anatomy.stacks:
            if (theirs := _counterpart(ours, other, self.matches)) is None:
                continue
            pairs = pair_blocks(first, ours, other, theirs, names)
            if pairs.fault:
                self._faults |= dict.fromkeys(first.anatomy.numbers[ours.name], pairs.fault)
            elif pairs.blocks:
                _rematch_blocks(self.matches, ours, theirs, pairs.blocks.old_numbers, other)
                self.report.add("Followed", pairs.followed)

    def partner(self, key: str) -> LazyTensor:
        return self._other.tensors[self.matches[key]]

    def meets_weight(self, key: str) -> bool:
        """True if the key has a partner, and that holds learned values."""
        return self.matches.get(key) in self._other.anatomy.learned

    def shapes_fit(self, key: str) -> bool:
        """True if the key's shape and its partner's differ only in sizes of 1, as a linear layer and a 1x1 conv do."""
        ours, theirs = self._first.tensors[key], self.partner(key)
        return [size for size in ours.shape if size != 1] == [size for size in theirs.shape if size != 1]

    @property
    def only_in_other(self) -> list[str]:
        matched = set(self.matches.values())
        return [key for key in self._other.tensors if key not in matched]

    def require_known_blocks(self, keys: list[str], title: str) -> None:
        """Stop if any of these keys is in a stack whose blocks cannot be paired. `title` names the other model."""
        for key in keys:
            if key in self._faults:
                raise WeightloomError(f"{title} does not line up with {self._first.name}: {self._faults[key]}")


def pair_blocks(first: StateDict, ours: Stack, other: StateDict, theirs: Stack, names: tuple[str, str]) -> BlockPairs:
    records = first.provenance.renumbered.get(ours.name), other.provenance.renumbered.get(theirs.name)
    pruned = history(ours.bare_name, dict(zip(names, records, strict=True)))
    our_past, their_past = (
        record or Renumbering(tuple(range(_extent(stack))), _extent(stack))
        for stack, record in zip((ours, theirs), records, strict=True)
    )
    if our_past.depth == their_past.depth:
        blocks = None if our_past.kept == their_past.kept else BlockMap.between(their_past.kept, our_past.kept)
        return BlockPairs(blocks, pruned)
    if are_misaligned(*records, ours.blocks.keys() & theirs.blocks.keys()):
        return BlockPairs(
            fault=f"{pruned}, and nothing tells which of its blocks belong with the other model's. Start from the "
            f"whole models, and prune afterwards. If you know that both have the same blocks, {_FORGET}."
        )
    if _extent(ours) == _extent(theirs) or not _may_be_pruned(first, ours, other, theirs):
        return BlockPairs()
    return BlockPairs(
        fault=f"{ours.bare_name} has {_extent(ours)} blocks in {names[0]} and {_extent(theirs)} in {names[1]}, and "
        "nothing tells which of them belong together. Start from models of one depth, and prune afterwards. If you "
        f"know which blocks the shorter one has, Prune the longer to those, then {_FORGET}."
    )


def _extent(stack: Stack) -> int:
    return max(stack.blocks) + 1


def _may_be_pruned(first: StateDict, ours: Stack, other: StateDict, theirs: Stack) -> bool:
    """Whether the shorter stack may have been renumbered. A piece that Select cut from a model keeps its numbers."""
    is_of_blocks = ours.name.endswith("blocks") or any(block.stack is ours for block in first.anatomy.blocks)
    sides = sorted(((first, ours), (other, theirs)), key=lambda side: _extent(side[1]))
    around_shorter, around_longer = (
        sum(key not in model.anatomy.block_of for key in stack.component.keys) for model, stack in sides
    )
    is_piece = ours.has_gaps or theirs.has_gaps or 2 * around_shorter < around_longer
    lacks_unused_last = ours.component.family.is_a("clip") and abs(_extent(ours) - _extent(theirs)) == 1  # as SD 2's
    return is_of_blocks and not (is_piece or lacks_unused_last)


def _counterpart(ours: Stack, other: StateDict, matches: dict[str, str]) -> Stack | None:
    for block, keys in ours.blocks.items():
        if key := next((key for key in keys if key in matches), None):
            holding = [it for it in other.anatomy.stacks if matches[key] in it.blocks.get(block, ())]
            return next((it for it in holding if it.inner(matches[key]).count(".") == ours.inner(key).count(".")), None)
    return next((it for it in other.anatomy.stacks if it.name == ours.name), None)


def _rematch_blocks(
    matches: dict[str, str], ours: Stack, theirs: Stack, pairs: Mapping[int, int], other: StateDict
) -> None:
    block_of = {key: block for block, keys in ours.blocks.items() for key in keys}
    spelling = {ours.inner(key): theirs.inner(matches.pop(key)) for key in block_of if key in matches}
    for key, block in block_of.items():
        inner = spelling.get(ours.inner(key), ours.inner(key))
        if block in pairs and (partner := theirs.key(pairs[block], inner)) in other.tensors:
            matches[key] = partner
