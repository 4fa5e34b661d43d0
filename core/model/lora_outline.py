"""A LoRA as the outline of its base model, so that selectors, curves and lists mean the same on both."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import torch

from ..families import BY_ID, Family, detect_family
from .anatomy import Anatomy, Component
from .anatomy.lora_names import ModuleName, split_part, with_dotted_numbers
from .provenance import Provenance
from .state_dict import StateDict
from .tensor import LazyTensor, PlainTensor

_ABSENT = PlainTensor.of(torch.zeros(1), "a block that the LoRA does not change")


@dataclass(frozen=True, eq=False, repr=False)
class Outline(StateDict):
    """A stand-in model with each of a LoRA's keys under the base's names, and a placeholder in every block."""

    components: list[Component] = field(default_factory=list)
    lora_keys: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.tensors, self.components)


def outline_of(lora: StateDict) -> Outline:
    reading = next(iter(lora.anatomy.lora_readings), None)
    family = reading.base.family if reading else detect_family({}, "diffusion")
    groups: dict[tuple[str, Family], dict[str, LazyTensor]] = defaultdict(dict)
    if reading and reading.has_its_width:
        records = lora.provenance.renumbered
        for stack, depth in reading.base.depths.items():
            pruned = (len(it.kept) for name, it in records.items() if native_stacks(lora).get(name) == stack)
            groups["", family] |= {f"{stack}.{block}.absent.part": _ABSENT for block in range(next(pruned, depth))}
    lora_keys = {}
    for serial, (key, tensor) in enumerate(lora.tensors.items()):
        module = ModuleName.of((split_part(key) or [key])[0])
        place = reading.places.get(module.layer) if reading and module.encoder is None else None
        prefix = f"text_encoder_{module.encoder}." if module.encoder else ""
        owner = BY_ID["t5" if module.encoder == 3 else "clip"] if module.encoder else family
        name = f"{prefix}{place.name if place else with_dotted_numbers(module.spelled)}.part{serial}"
        groups[prefix, owner][name] = tensor
        lora_keys[name] = key
    components = [Component(it.kind, prefix, it, tuple(keys)) for (prefix, it), keys in groups.items()]
    tensors = {name: tensor for group in groups.values() for name, tensor in group.items()}
    return Outline(tensors, provenance=Provenance(lora.name), components=components, lora_keys=lora_keys)


def native_stacks(lora: StateDict) -> dict[str, str]:
    """The base model's name for each of the LoRA's stacks, where both number the blocks alike."""
    names = {}
    if reading := next(iter(lora.anatomy.lora_readings), None):
        for stack, numbers in lora.anatomy.numbers.items():
            key, number = next(iter(numbers.items()))
            place = reading.places.get(ModuleName.of((split_part(key) or [key])[0]).layer)
            if place and stack.count("blocks") < 2 and not reading.base.family.is_a("sd"):
                names[stack] = place.name.partition(f".{number}.")[0]
    return names
