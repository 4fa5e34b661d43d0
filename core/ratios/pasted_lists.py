"""What each number stands for in the lists that people share."""

from collections.abc import Sequence

from ..basics.report import Report
from ..model.state_dict import StateDict

Slots = list[Sequence[str]]  # the keys that each number applies to

_SD15_BLOCKS, _SDXL_BLOCKS, _FLUX_BLOCKS = 25, 19, 57


def trunk_slots(state_dict: StateDict) -> Slots:
    """One for each main block. A UNet's embeddings follow its first block, and its output layers the last."""
    anatomy = state_dict.anatomy
    slots: Slots = [block.keys for block in anatomy.trunk]
    if _is_unet(state_dict):
        slots[0] = [*slots[0], *_outside(state_dict, "time_embed.", "label_emb.")]
        slots[-1] = [*slots[-1], *_outside(state_dict, "out.")]
    return slots


def conventions(state_dict: StateDict) -> dict[int, tuple[str, Slots]]:
    """By the length of the list: its name and its slots."""
    anatomy, trunk = state_dict.anatomy, trunk_slots(state_dict)
    texts = anatomy.of_kind("text")
    found = {len(trunk): ("one number a block", trunk)}
    if _is_unet(state_dict):
        if len(trunk) == _SDXL_BLOCKS:
            skipped: Slots = [[], [], []]
            found[_SD15_BLOCKS] = (
                "SD 1.5's blocks, less IN09-11 and OUT09-11",
                trunk[:9] + skipped + trunk[9:] + skipped,
            )
        base = [key for text in texts for key in text.keys]
        found |= {length + 1: (f"BASE, then {name}", [base, *slots]) for length, (name, slots) in found.items()}
    elif len(trunk) == _FLUX_BLOCKS and trunk and anatomy.trunk[0].stack.bare_name == "double_blocks":
        clip, t5 = ([key for it in texts if it.family.name == name for key in it.keys] for name in ("CLIP", "T5"))
        entry = _outside(state_dict, "img_in.", "txt_in.", "time_in.", "vector_in.", "guidance_in.")
        slots = [clip, t5, entry, *trunk, _outside(state_dict, "final_layer.")]
        found[len(slots)] = ("CLIP, T5, IN, the double and single blocks, OUT", slots)
    return found


def note_convention(report: Report, length: int, name: str) -> None:
    if (row := ("List", f"{length} numbers: {name}")) not in report.rows:
        report.add(*row)


def _is_unet(state_dict: StateDict) -> bool:
    return any(block.stack.bare_name == "input_blocks" for block in state_dict.anatomy.trunk[:1])


def _outside(state_dict: StateDict, *starts: str) -> list[str]:
    component = state_dict.anatomy.trunk[0].stack.component
    return [key for key in component.keys if component.bare(key).startswith(starts)]
