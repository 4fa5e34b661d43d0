"""What each number stands for in the lists that people share."""

from collections.abc import Sequence

from ..basics.report import Report
from ..families.family import Slot
from ..model.anatomy import Component
from ..model.nicknames import keys_with_ends
from ..model.state_dict import StateDict

Slots = list[Sequence[str]]  # the keys that each number applies to


def trunk_slots(state_dict: StateDict) -> Slots:
    """The keys of each main block."""
    return [keys_with_ends(state_dict, block) for block in state_dict.anatomy.trunk]


def conventions(state_dict: StateDict) -> dict[int, tuple[str, Slots]]:
    """The list conventions that fit the model, by their length: each one's name and slots."""
    trunk = trunk_slots(state_dict)

    def expanded(slot: Slot) -> Slots:
        if isinstance(slot, slice):
            return trunk[slot]
        if isinstance(slot, str):
            texts = state_dict.anatomy.of_kind("text")
            return [[key for text in texts if not slot or text.family.is_a(slot) for key in text.keys]]
        return [_outside(state_dict, slot)]

    found = {len(trunk): ("one number a block", trunk)}
    if not trunk:
        return found
    for block_list in _main(state_dict).family.block_lists:
        if block_list.depth in (None, len(trunk)):
            slots = [keys for slot in block_list.slots for keys in expanded(slot)]
            found[len(slots)] = (block_list.name, slots)
    return found


def note_convention(report: Report, length: int, name: str) -> None:
    if (row := ("List", f"{length} numbers: {name}")) not in report.rows:
        report.add(*row)


def _main(state_dict: StateDict) -> Component:
    return state_dict.anatomy.trunk[0].stack.component


def _outside(state_dict: StateDict, starts: tuple[str, ...]) -> list[str]:
    component = _main(state_dict)
    return [key for key in component.keys if component.bare(key).startswith(starts)]
