"""Weights, shares and strengths: one number, or a number for each block."""

import math
from collections.abc import Collection, Mapping
from itertools import groupby

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import spread_text
from ..model.lora_outline import outline_of
from ..model.state_dict import StateDict
from .block_weights import BlockWeights

__all__ = ["BlockWeights", "Weight", "per_key", "report_weights"]

Weight = float | BlockWeights


def per_key(
    weight: Weight,
    state_dict: StateDict,
    name: str,
    report: Report,
    keys: Collection[str] | None = None,
    quietly: bool = False,
) -> dict[str, float]:
    """Resolve a weight for each of `keys`, by default all learned ones, and report it under `name`."""
    keys = state_dict.anatomy.learned if keys is None else keys
    if isinstance(weight, BlockWeights):
        resolved = weight.resolve(state_dict, report)
        values = {key: resolved[key] for key in keys}
    elif math.isfinite(weight):
        values = dict.fromkeys(keys, float(weight))
    else:
        raise WeightloomError(f"`{name}` is {weight}. It must be a finite number.")
    if not quietly:
        report_weights(values, state_dict, name, report)
    return values


def report_weights(
    values: Mapping[str, float], state_dict: StateDict, name: str, report: Report, suffix: str = ""
) -> None:
    """Report the range of the values, and where they differ, a line of detail for each run of equal blocks."""
    report.add(name, spread_text(values.values()) + suffix)
    if len(set(values.values())) <= 1:
        return
    if state_dict.anatomy.of_kind("lora"):
        state_dict = outline = outline_of(state_dict)
        values = {name: values[key] for name, key in outline.lora_keys.items() if key in values}
    anatomy = state_dict.anatomy
    groups: dict[str, list[float]] = {str(block): [] for block in anatomy.blocks}
    for key, value in values.items():
        place = anatomy.block_of.get(key) or f"{anatomy.component_of[key].kind}, outside blocks"
        groups.setdefault(str(place), []).append(value)
    spreads = [(place, spread_text(found)) for place, found in groups.items() if found]
    lines = []
    for (_, spread), run in groupby(spreads, key=lambda item: (item[0].rstrip("0123456789"), item[1])):
        first, *rest = (place for place, _ in run)
        lines.append((f"{first}-{rest[-1].rpartition('.')[2]}" if rest else first, spread))
    width = max(len(place) for place, _ in lines)
    report.detail += [name, *(f"  {place:<{width}}  {spread}" for place, spread in lines)]
