"""What the editor draws on Block Weights."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from ..model.lora_outline import outline_of
from ..model.state_dict import StateDict
from .block_weights import BlockWeights
from .curves import PRESETS, sample_curve


def curve_view(weights: BlockWeights, state_dict: StateDict | None) -> dict[str, Any]:
    bars = []
    if state_dict is not None and state_dict.anatomy.of_kind("lora"):
        outline = outline_of(state_dict)
        bars = list(_bars(weights.on_outline(state_dict, outline), outline))
    elif state_dict is not None:
        bars = list(_bars(weights.resolve(state_dict), state_dict))
    return {"bars": bars, "presets": {name: sample_curve(curve, 2) for name, curve in PRESETS.items()}}


def _bars(values: dict[str, float], state_dict: StateDict) -> Iterator[dict[str, Any]]:
    """A bar for each block and for the layers at either end, with the selector that sets it."""
    anatomy = state_dict.anatomy
    if not anatomy.blocks:
        return
    main = anatomy.blocks[0].stack.component
    scope = f"@{main.kind} " if len(anatomy.components) > 1 else ""
    blocks = [(it.stack.bare_name, f"{scope}{it}", it.keys) for it in anatomy.blocks if it.stack.component is main]
    first, last = ("in", "@entry", anatomy.ends["@entry"]), ("out", "@exit", anatomy.ends["@exit"])
    for group, selector, keys in (first, *blocks, last):
        if found := [values[key] for key in keys]:
            yield {"group": group, "selector": selector, "value": fmean(found), "is_mixed": min(found) != max(found)}
