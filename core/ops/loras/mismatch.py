"""Telling that a LoRA is for another model."""

from ...families.bases import BASES
from ...lora.adapters import Adapter
from ...model.anatomy.lora_bases import described
from ...model.state_dict import StateDict


def other_base(model: StateDict, lora: StateDict, adapters: list[Adapter], fitting: list[Adapter]) -> str:
    """The message, if most of the LoRA misses the model and we know whom it is for."""
    meant, found = (sum(it.module.text_encoder is None for it in group) for group in (adapters, fitting))
    readings = lora.anatomy.lora_readings
    for component in model.anatomy.of_kind("diffusion")[:1] if readings and 2 * found < meant else ():
        family, widths = component.family, {model.tensors[key].shape[1] for key in model.anatomy.linear}
        ids = [it.removesuffix(".diffusers") for it in (family.id, *family.variant_of)]
        kin = [it for id in ids for it in BASES if it.family_id == id]
        size = next((it for it in kin if it.width in widths and it.family.name == family.name), None)
        if not family.is_known or any(it.base is size or (it.base in kin and not it.has_its_width) for it in readings):
            continue
        if size or not any(it.base in kin and it.base.width in widths for it in readings):
            return (
                f"{lora.name} is for {described(readings)}, and {model.name} is {size.name if size else family.name}. "
                "Pick a LoRA that was made for this model."
            )
    return ""
