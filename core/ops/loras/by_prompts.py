"""Merge by Prompts for LoRAs. It changes only their input-side factors, so the result is an ordinary LoRA."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...basics.errors import WeightloomError
from ...basics.wording import shape_text, some
from ...families.bases import BASES
from ...lora.adapters import Adapter
from ...model.anatomy.lora_bases import Reading, likeliest_readings
from ...model.anatomy.lora_names import ModuleName, lora_stacks
from ...model.profile import Profile
from ...model.state_dict import StateDict
from ...model.tensor import PlainTensor
from ..merging.parents import Parents
from .merge import Member, added, joined_loras, require_no_base
from .sums import Summand, dtype_of, shape_of, sum_adapters


def merge_loras_by_prompts(loras: Mapping[str, StateDict], parents: Parents, label: str) -> StateDict:
    first, *others = parents.profiles
    for other in others:
        first.require_same_model(other)
    layers, numbers = _Layers(first, loras.values()), {socket: number for number, socket in enumerate(loras)}
    unmet = dict(loras)

    def combine(members: list[Member], reading: Reading | None) -> Adapter:
        require_no_base(members, "in a merge by prompts")
        name = layers.name_of(members[0].adapter)
        steering = parents.steering(
            members[0].adapter.module.spelled, [it.sketches.get(name) for it in parents.profiles]
        )

        def its_part(member: Member) -> Adapter:
            adapter, number = member.adapter, numbers[member.socket]
            if name:
                layers.require_width(name, member)
                unmet.pop(member.socket, None)
            if not steering:
                return replace(adapter, scale=adapter.scale * parents.shares[number])
            if not adapter.is_plain:
                adapter = sum_adapters([Summand(adapter)], shape_of(adapter), True, label)
            side = "down" if adapter.is_plain else "diff"
            old = adapter.parts[side]
            new = PlainTensor(old.shape, dtype_of([adapter]), steering(old.values, number), is_rounded=False)
            return replace(adapter, parts={**adapter.parts, side: new})

        return added([replace(it, adapter=its_part(it)) for it in members], reading, label)

    result = joined_loras(loras, None, combine, label)
    if unmet:
        raise _other_model(some([it.name for it in unmet.values()]), "it has none of the layers that the LoRA changes")
    return parents.described(result, "module")


class _Layers:
    """Finds a LoRA's modules among the layers of a profile, which has ComfyUI's names."""

    def __init__(self, profile: Profile, loras: Iterable[StateDict]) -> None:
        self._profile, self._depths = profile, _depths(profile.shapes)
        own = {ModuleName.of(name.removesuffix(".weight")).layer: name for name in profile.shapes}

        def found_by(reading: Reading) -> dict[str, str]:
            layers = {layer: ModuleName.of(place.name).layer for layer, place in reading.places.items()}
            return {layer: own[it] for layer, it in layers.items() if it in own}

        self._names: dict[str, str] = {}
        for lora in loras:  # its names may suit several bases, and the profile tells which is meant
            self._require_depth(lora)
            readings = (it for base in BASES for it in likeliest_readings(lora.tensors, [base]))
            fullest: dict[str, str] = max(map(found_by, readings), key=len, default={})
            self._names |= fullest
        self._names |= own

    def name_of(self, adapter: Adapter) -> str:
        """Empty if the profile does not measure that module."""
        is_measured = adapter.module.text_encoder is None and not adapter.is_for_bias
        return self._names.get(adapter.module.layer, "") if is_measured else ""

    def require_width(self, name: str, member: Member) -> None:
        shape, measured = shape_of(member.adapter), self._profile.shapes[name]
        is_transposed = name in self._profile.sketches and self._profile.sketches[name].is_transposed
        if math.prod(shape[1:]) != measured[0 if is_transposed else 1]:
            raise _other_model(member.name, f"{name} is {shape_text(measured)} and {shape_text(shape)}")

    def _require_depth(self, lora: StateDict) -> None:
        """Blocks are paired by number."""
        records = lora.provenance.renumbered
        if any(len(it.kept) not in self._depths for it in records.values()):
            raise _other_model(lora.name, "the LoRA is for a pruned one")
        main = (key for key in lora.tensors if ModuleName.of(key).text_encoder is None)
        last = max(_depths(main), default=0) - 1
        if last >= max(self._depths, default=0):
            raise _other_model(lora.name, f"it has no block {last}")


def _depths(names: Iterable[str]) -> set[int]:
    return {1 + max(int(name[place]) for name, place in places.items()) for places in lora_stacks(names).values()}


def _other_model(lora: str, cause: str) -> WeightloomError:
    return WeightloomError(
        f"The profile is of another model than {lora} is for: {cause}. Run Calibrate on the LoRA's own base, with the "
        "LoRA on it."
    )
