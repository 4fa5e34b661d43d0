"""Keeps a LoRA's strength when its modules are renamed or its config is left behind."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..model.anatomy.lora_names import ModuleName, split_part
from ..model.config import PEFT_CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from .adapters import Adapter, extra_keys, read_lora, spell_lora, with_scale_in_a_part
from .noted_scales import DIFFUSERS_ENTRY, noted_scales, noting, without_notes
from .peft import config_after_renaming, config_of, require_readable
from .trainers import read_as_trained


def self_contained(lora: StateDict, report: Report) -> StateDict:
    """Move a PEFT adapter's strength from its config into its tensors. Any other state dict is returned as it is."""
    if PEFT_CONFIG not in lora.side_files or not lora.anatomy.of_kind("lora"):
        return lora
    side_files = {name: file for name, file in lora.side_files.items() if name != PEFT_CONFIG}
    if config_of(lora) is None:
        return replace(lora, side_files=side_files)
    try:
        adapters, doubled = read_as_trained(lora, Report())
        require_no_settings(lora, adapters)
    except WeightloomError as error:
        raise WeightloomError(f"{error} To copy it as it is, with its config, turn Save's `as_folder` on.") from None
    if all(it.scale == 1 and {lora.tensors[key] for key in it.keys} == {*it.parts.values()} for it in adapters):
        return replace(lora, side_files=side_files)
    report.add("Strength", f"moved from {PEFT_CONFIG} into the tensors")
    others = {key: lora.tensors[key] for key in (*extra_keys(lora), *doubled)}
    tensors = spell_lora(map(_with_scale_as_alpha, adapters)) | others
    return replace(lora, tensors=tensors, side_files=side_files, metadata=without_notes(lora.metadata))


def require_no_settings(lora: StateDict, adapters: list[Adapter]) -> None:
    if adapter := next((it for it in adapters if it.settings), None):
        raise WeightloomError(
            f"{lora.name} is {adapter.kind_name} with settings that only its {PEFT_CONFIG} can hold. Bake it into its "
            "model, then use Extract LoRA."
        )


def after_renaming(lora: StateDict, result: StateDict, new_keys: Mapping[str, str]) -> StateDict:
    """Update the config and the metadata of `result` to the modules' new names."""
    if not lora.anatomy.of_kind("lora"):
        return result
    found = ((split_part(old), split_part(new)) for old, new in new_keys.items())
    new_modules = {old[0]: new[0] for old, new in found if old and new}
    if config := config_of(lora):
        require_readable(lora)
        content = config_after_renaming(lora, config, new_modules)
        return replace(result, side_files={**result.side_files, PEFT_CONFIG: content})
    if DIFFUSERS_ENTRY not in lora.metadata:  # any other note is the same for all modules
        return result
    adapters = [it for it in read_lora(lora)[0] if it.module.spelled in new_modules]
    scales = noted_scales(lora, adapters)
    renamed = [
        (replace(it, module=ModuleName.of(new_modules[it.module.spelled])), scales.get(it.keys[0], 1.0))
        for it in adapters
    ]
    return replace(result, metadata=without_notes(result.metadata) | noting(lora, renamed))


def _with_scale_as_alpha(adapter: Adapter) -> Adapter:
    """Store the scale as an alpha, so the factors keep their bits. A bias or an unfactored LoKr is scaled instead."""
    if not adapter.rank:
        return with_scale_in_a_part(adapter, "Save")
    alpha = PlainTensor.of(torch.tensor(adapter.scale * adapter.rank), f"the alpha of {adapter.module.spelled}")
    return replace(adapter, parts={**adapter.parts, "alpha": alpha}, scale=1.0)
