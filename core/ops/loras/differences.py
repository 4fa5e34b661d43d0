"""LoRAs as the changes that they make. Factors cannot be compared: many pairs of them give one change."""

import math
from dataclasses import replace

from ...basics.report import Report
from ...lora.adapters import BESIDE_FACTORS, Adapter
from ...lora.changes import change_of
from ...model.anatomy.lora_bases import Reading
from ...model.anatomy.lora_names import with_dotted_numbers
from ...model.dtypes import FP32
from ...model.provenance import Provenance
from ...model.selector import select_keys
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor
from .files import adapters_of, with_common_names


def as_differences(a: StateDict, b: StateDict, keys: str, report: Report, label: str) -> tuple[StateDict, StateDict]:
    """Each LoRA's weight changes as a state dict, under common names. `keys` chooses among the first's modules."""
    chosen = set(select_keys(a, keys))
    ours = [it for it in adapters_of(a, "state_dict_a", report) if chosen.intersection(it.keys)]
    groups, reading = with_common_names([a, b], [ours, adapters_of(b, "state_dict_b", report)], report, label)
    first, second = (
        {key: it for adapter in group for key, it in _changes(adapter, reading, label).items()} for group in groups
    )
    if keys.strip():
        second = {key: tensor for key, tensor in second.items() if key in first}
    report.add("Compared", "the changes that the two LoRAs make")
    return StateDict(first, provenance=Provenance(a.name)), StateDict(second, provenance=Provenance(b.name))


def _changes(adapter: Adapter, reading: Reading | None, label: str) -> dict[str, LazyTensor]:
    module = adapter.module
    place = reading.places.get(module.layer) if reading and module.encoder is None else None
    name = place.name if place and place.pieces == 1 else with_dotted_numbers(module.layer)
    if place and place.pieces > 1:
        name = f"{place.name}_{place.position + 1}of{place.pieces}"
    name = f"text_encoders.te{module.encoder}.{name}" if module.encoder else name
    if adapter.shape is None:
        return {f"{name}.{part}_": tensor for part, tensor in adapter.parts.items() if part != "alpha"}
    beside = {part: tensor for part, tensor in adapter.parts.items() if part in BESIDE_FACTORS}
    bare = replace(adapter, parts={part: tensor for part, tensor in adapter.parts.items() if part not in beside})
    shape = (adapter.shape[0], math.prod(adapter.shape[1:])) if len(adapter.shape) > 1 else adapter.shape
    change = PlainTensor(shape, FP32, change_of(bare, label))
    leaf = "bias" if adapter.is_for_bias else "weight"
    return {f"{name}.{part}": tensor for part, tensor in {leaf: change, **beside}.items()}
