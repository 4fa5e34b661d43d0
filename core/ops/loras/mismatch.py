"""Telling that a LoRA is for another model, or that several are not for the same one."""

from collections.abc import Sequence
from itertools import combinations

from ...basics.errors import WeightloomError
from ...families.bases import BASES
from ...lora.adapters import Adapter
from ...model.anatomy.lora_bases import bases_text, likeliest_readings
from ...model.anatomy.lora_names import ModuleName, split_part
from ...model.lora_outline import native_stacks
from ...model.renumbering import Renumbering, are_misaligned, history
from ...model.state_dict import StateDict


def other_base(model: StateDict, lora: StateDict, adapters: list[Adapter], fitting: list[Adapter]) -> str:
    """An error message if most of the LoRA misses the model and it is known to be for another. Otherwise empty."""
    meant, found = (sum(it.module.text_encoder is None for it in group) for group in (adapters, fitting))
    readings = lora.anatomy.lora_readings
    components = model.anatomy.of_kind("diffusion")
    if not (components and readings and 2 * found < meant):
        return ""
    family = components[0].family
    widths = {model.tensors[key].shape[1] for key in model.anatomy.linear}
    ids = [it.removesuffix(".diffusers") for it in (family.id, *family.variant_of)]
    kin = [it for id in ids for it in BASES if it.family_id == id]
    size = next((it for it in kin if it.width in widths and it.family.name == family.name), None)
    if not family.is_known or any(it.base is size or (it.base in kin and not it.has_its_width) for it in readings):
        return ""
    if not size and any(it.base in kin and it.base.width in widths for it in readings):
        return ""
    return (
        f"{lora.name} is for {bases_text(readings)}, and {model.name} is {size.name if size else family.name}. "
        "Pick a LoRA that was made for this model."
    )


def require_one_base(loras: Sequence[StateDict]) -> None:
    for one, other in combinations(filter(_layers, loras), 2):
        if not _may_share_a_base(one, other):
            ours, theirs = (bases_text(it.anatomy.lora_readings) or "another model" for it in (one, other))
            raise WeightloomError(
                f"{one.name} is for {ours}, and {other.name} is for {theirs}. Pick LoRAs that were made for one "
                "model. If these were, bake them into it, then use Extract LoRA."
            )


def _may_share_a_base(one: StateDict, other: StateDict) -> bool:
    """Whether two LoRAs could be for one model, or for relatives that share LoRAs, such as Flux and Chroma."""
    ours, theirs = one.anatomy.lora_readings, other.anatomy.lora_readings
    if not (ours and theirs):  # an unknown model is told only from a known one, by having none of its stacks or layers
        shared = _layers(one) & _layers(other) or one.anatomy.numbers.keys() & other.anatomy.numbers.keys()
        return bool(shared) or not (ours or theirs) or not (one.anatomy.numbers and other.anatomy.numbers)
    are_sized = ours[0].has_its_width and theirs[0].has_its_width
    bases = [it.base for it in (*ours, *theirs)] if are_sized else BASES
    layers = {layer for it in (ours[0], theirs[0]) for layer in it.places}
    joint = [it for it in likeliest_readings({**one.tensors, **other.tensors}, bases) if layers <= it.places.keys()]
    if not are_sized:
        return bool(joint)
    are_whole = ours[0].has_its_depth and theirs[0].has_its_depth
    pairs = [(a.base, b.base) for a in ours for b in theirs]
    has_one_size = any(a.width == b.width and (a.depths == b.depths or not are_whole) for a, b in pairs)
    return has_one_size and any(it.is_within_its_depth for it in joint)


def _layers(lora: StateDict) -> set[str]:
    """The layers of the diffusion model that the LoRA changes."""
    modules = (ModuleName.of(found[0]) for key in lora.tensors if (found := split_part(key)))
    return {module.layer for module in modules if module.text_encoder is None}


def require_one_numbering(loras: Sequence[StateDict]) -> None:
    if not any(lora.provenance.renumbered for lora in loras):
        return
    for one, other in combinations(loras, 2):
        ours, theirs = _stacks(one), _stacks(other)
        for name in ours.keys() & theirs.keys():
            (our_record, our_last), (their_record, their_last) = ours[name], theirs[name]
            records = our_record, their_record
            last = max(our_last, their_last) if all(records) else their_last if our_record else our_last
            if any(it and len(it.kept) <= last for it in records) or are_misaligned(*records, range(last + 1)):
                raise WeightloomError(
                    f"{history(name, {one.name: our_record, other.name: their_record})}, so unlike blocks of "
                    f"{one.name} and {other.name} would meet. Prune each with the same `keep`, or only afterwards."
                )


def _stacks(lora: StateDict) -> dict[str, tuple[Renumbering | None, int]]:
    """Each stack's record of pruning and its last block, by the model's name for the stack."""
    names = native_stacks(lora)
    return {
        names.get(stack, stack): (lora.provenance.renumbered.get(stack), max(numbers.values()))
        for stack, numbers in lora.anatomy.numbers.items()
    }
