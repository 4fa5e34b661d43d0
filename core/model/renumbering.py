"""The record of which blocks Prune kept. Merges and LoRAs pair blocks by number, so they need it."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..basics.wording import ranges_text
from .anatomy import Anatomy
from .block_map import BlockMap

ENTRY = "weightloom.kept_blocks"
_ASCENDING, _AS_LISTED = 1, 2  # its formats


@dataclass(frozen=True)
class Renumbering:
    """The record of which blocks a pruned stack has kept."""

    kept: tuple[int, ...]  # the number that each block had before any pruning
    depth: int  # before any pruning; 0 for a LoRA that was itself pruned, and not made on a pruned model
    before: tuple[tuple[int, ...], ...] = field(default=(), compare=False)  # `kept` after earlier Prunes; not saved

    def map_from(self, depth: int) -> BlockMap | None:
        """The map to the current block numbers from the time when the stack had this depth, if it ever did."""
        then = next((it for it in (range(self.depth), *self.before) if len(it) == depth), None)
        return None if then is None else BlockMap.between(then, self.kept)

    def __str__(self) -> str:
        return f"pruned to {ranges_text(self.kept)}"


Records = Mapping[str, Renumbering]  # by the stack's name


def after_pruning(records: Records, stack: str, blocks: BlockMap, depth: int) -> Records:
    if (earlier := records.get(stack)) is None:
        return {**records, stack: Renumbering(tuple(blocks.old_numbers.values()), depth)}
    kept = tuple(blocks.pick(earlier.kept))
    return {**records, stack: replace(earlier, kept=kept, before=(*earlier.before, earlier.kept))}


def are_misaligned(one: Renumbering | None, other: Renumbering | None, blocks: Iterable[int]) -> bool:
    """Whether any of these numbers stands for two different blocks."""

    def original(record: Renumbering | None, block: int) -> int:
        return record.kept[block] if record and block < len(record.kept) else block

    return any(original(one, block) != original(other, block) for block in blocks)


def history(stack: str, sides: Mapping[str, Renumbering | None]) -> str:
    return "; ".join(f"{stack} of {name} was {record} and renumbered" for name, record in sides.items() if record)


def carried(records: Records, old: Anatomy, new: Anatomy, new_keys: Mapping[str, str]) -> Records:
    """Move the records to the names that their stacks have after keys changed. A stack that is gone loses its own."""
    result = {}
    for stack, record in records.items():
        members = {new_keys[key]: block for key, block in old.numbers.get(stack, {}).items() if key in new_keys}
        fitting = [name for name, numbers in new.numbers.items() if members and members.items() <= numbers.items()]
        if fitting:
            innermost = fitting[-1]
            # Select may have taken a model's last blocks away. A LoRA need not have them.
            present = None if new.of_kind("lora") else max(new.numbers[innermost].values()) + 1
            result[innermost] = replace(record, kept=record.kept[:present])
    return result


def as_metadata(records: Records) -> dict[str, str]:
    stacks = {stack: {"kept": it.kept, "depth": it.depth} for stack, it in records.items()}
    format = _ASCENDING if all(is_ascending(it.kept) for it in records.values()) else _AS_LISTED
    return {ENTRY: json.dumps({"format": format, "stacks": stacks}, sort_keys=True)} if stacks else {}


def is_ascending(kept: Sequence[int]) -> bool:
    return list(kept) == sorted(set(kept))


def from_metadata(text: str, anatomy: Anatomy, where: str, report: Report) -> Records:
    """Parse the saved records. The weights are sound without them, so an unusable one is only a warning."""
    try:
        entry = parse_object(text, where)
    except WeightloomError:
        entry = {}
    stacks = entry.get("stacks") if entry.get("format") in (_ASCENDING, _AS_LISTED) else None
    records = (
        [_record(name, it, anatomy, entry["format"]) for name, it in stacks.items()]
        if isinstance(stacks, dict)
        else [None]
    )
    if None in records:
        report.warn(
            f"{where} was pruned, but its list of kept blocks is damaged, out of date or from a newer Weightloom. "
            "A LoRA or a merge may meet the wrong blocks: update Weightloom, or start from the whole model."
        )
    return dict(filter(None, records))


def _record(stack: str, fields: object, anatomy: Anatomy, format: int) -> tuple[str, Renumbering] | None:
    # A GGUF's keys have lost the prefix that the stack was recorded with.
    stack = max((name for name in anatomy.numbers if f".{stack}".endswith(f".{name}")), key=len, default=stack)
    match fields:
        case {"kept": [*kept], "depth": int(depth)} if stack in anatomy.numbers and depth <= 10**6:
            is_sound = all(type(block) is int and 0 <= block < 10**6 for block in kept)
            is_sound = is_sound and (format == _AS_LISTED or is_ascending(kept))
            present = max(anatomy.numbers[stack].values()) + 1
            is_lora = bool(anatomy.of_kind("lora"))
            if is_sound and (present <= len(kept) if is_lora else present == len(kept) and max(kept) < depth):
                return stack, Renumbering(tuple(kept), depth)
    return None
