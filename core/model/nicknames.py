"""What SuperMerger calls the parts of a model: `IN04`, `M00`, `OUT03-OUT05`, `BASE`, and for Flux `D00` and `S00`."""

import re

from ..basics.errors import WeightloomError
from .anatomy import Block
from .state_dict import StateDict

_BLOCKS = re.compile(r"(IN|OUT|MID|M|D|S)([0-9]{1,2})(?:-(?:\1)?([0-9]{1,2}))?", re.IGNORECASE)
_STACKS = {
    "IN": "input_blocks",
    "OUT": "output_blocks",
    "M": "middle_block",
    "D": "double_blocks",
    "S": "single_blocks",
}
_ENCODERS = {"te1": "clip_l", "te2": "clip_g", "t5_xxl": "t5xxl"}


def is_for_text(term: str) -> bool:
    return term.upper() == "BASE"


def by_nickname(state_dict: StateDict, term: str) -> set[str]:
    """The keys that a nickname selects. A text encoder's family is a nickname too, in any letter case."""
    name = term.lower().replace("-", "_")
    if match := _BLOCKS.fullmatch("M00" if name == "mid" else term):
        letters = match[1].upper().removesuffix("ID")
        return _in_blocks(state_dict, term, letters, int(match[2]), int(match[3] or match[2]))
    family = _ENCODERS.get(name, name)
    encoders = (it for it in state_dict.anatomy.of_kind("text") if is_for_text(term) or it.family.is_a(family))
    return {key for encoder in encoders for key in encoder.keys}


def keys_with_ends(state_dict: StateDict, block: Block) -> list[str]:
    """A block's keys, plus a UNet's time embedding for its first block and its output layer for its last."""
    model = block.stack.component
    starts = model.family.with_first_block if block is state_dict.anatomy.trunk[0] else ()
    if block is state_dict.anatomy.trunk[-1]:
        starts += model.family.with_last_block
    return [*block.keys, *(key for key in model.keys if starts and model.bare(key).startswith(starts))]


def _in_blocks(state_dict: StateDict, term: str, letters: str, first: int, last: int) -> set[str]:
    blocks = {it.number or 0: it for it in state_dict.anatomy.trunk if it.stack.bare_name == _STACKS[letters]}
    if blocks and not first <= last <= max(blocks):
        raise WeightloomError(f"{state_dict.name} has no `{term}`: those end at {letters}{max(blocks):02}.")
    return {key for number, it in blocks.items() if first <= number <= last for key in keys_with_ends(state_dict, it)}
