"""An adapter that PEFT saved, as PEFT itself would merge it."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..basics.errors import WeightloomError
from ..basics.json_text import json_file, parse_object
from ..families.lora import unread_kind
from ..model import rows
from ..model.anatomy.lora_names import split_part
from ..model.config import PEFT_CONFIG
from ..model.dtypes import FP32
from ..model.prefixes import PEFT
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.functions import Whole
from .adapters import Adapter, read_lora
from .peft_config import PeftConfig


def config_of(lora: StateDict) -> PeftConfig | None:
    """The LoRA's PEFT config, if it applies. A file with its own alphas was converted, so its config does not."""
    if PEFT_CONFIG not in lora.side_files or any(key.endswith(".alpha") for key in lora.tensors):
        return None
    where = f"{PEFT_CONFIG} of {lora.name}"
    return PeftConfig(parse_object(lora.side_file(PEFT_CONFIG), where), where)


def require_readable(lora: StateDict) -> None:
    config = config_of(lora)
    kind = config.type if config and not config.is_read else unread_kind(lora.tensors)
    if kind or not any(map(_shows_an_adapter, lora.tensors)):
        raise WeightloomError(
            f"{lora.name} is an adapter of {f'the kind {kind}' if kind else 'an unknown kind'}, which Weightloom "
            "cannot read. Merge it into its model with the program that trained it, or ask its maker for a LoRA."
        )
    if config and config.base_change:
        raise changed_base(lora, config, f"set `init_lora_weights` to true in {PEFT_CONFIG}")
    if config:
        config.require_plain_settings()


def _shows_an_adapter(key: str) -> bool:
    """True if the key proves an adapter. Under PEFT's prefix, any plain `weight` looks like a replacement."""
    found = split_part(key)
    return found is not None and (found[1] not in ("set_weight", "set_bias") or key.endswith((".set_weight", ".scale")))


def changed_base(lora: StateDict, config: PeftConfig, override: str) -> WeightloomError:
    return WeightloomError(
        f"{lora.name} was trained with {config.base_change}, which first changes the base model, so on the usual "
        "base it would be far off. Ask its maker for a plain LoRA: PEFT's `save_pretrained` makes one with "
        f"`path_initial_model_for_weight_conversion`. If your model is that changed base, {override}."
    )


def as_peft_merges(lora: StateDict, adapters: list[Adapter], config: PeftConfig | None) -> list[Adapter]:
    """Apply the config's scales and settings, and convert the parts that only PEFT has into common ones."""
    adapters = list(map(_with_embedding_transposed, adapters))
    if config is None:
        if unreadable := next((it for it in adapters if "lora_E" in it.parts or _is_convolution_ia3(it)), None):
            raise WeightloomError(
                f"{lora.name} is {'an AdaLoRA' if 'lora_E' in unreadable.parts else 'an IA3'}, which cannot be read "
                f"without its {PEFT_CONFIG}. Put the two files in a folder of their own."
            )
        return adapters
    scales = {it.module: config.scale(name_of(it), it.rank) for it in adapters if has_scale(it)}
    result = []
    for adapter in adapters:
        if has_scale(adapter) or adapter.is_peft:  # the bias of `lora_B` has its factors' scale
            adapter = replace(_with_singular_values(adapter), scale=scales.get(adapter.module, 1.0))
        elif "oft_R" in adapter.parts:
            adapter = replace(adapter, settings=config.oft_settings)
        elif _is_convolution_ia3(adapter):
            factors = adapter.parts["ia3_l"]
            shape = (1, factors.numel) if config.is_feedforward(name_of(adapter)) else (factors.numel, 1)
            adapter = replace(adapter, parts={"ia3_l": replace(factors, shape=shape)})
        result.append(adapter)
    return result


def has_scale(adapter: Adapter) -> bool:
    return bool(adapter.rank) or "lokr_w1" in adapter.parts


def name_of(adapter: Adapter) -> str:
    return adapter.module.spelled.removeprefix(PEFT)


def config_after_renaming(lora: StateDict, config: PeftConfig, new_modules: Mapping[str, str]) -> bytes:
    """The config of the modules that are left, each under its new name."""
    adapters = [it for it in map(_with_embedding_transposed, read_lora(lora)[0]) if it.module.spelled in new_modules]
    adapters = [it for it in adapters if not it.is_for_bias and "set_weight" not in it.parts]
    new = {name_of(it): new_modules[it.module.spelled].removeprefix(PEFT) for it in adapters}
    fields = config.targeting(list(new.values()))
    if config.type == "IA3":
        fields["feedforward_modules"] = [name for old, name in new.items() if config.is_feedforward(old)]
    elif config.type == "ADALORA" and isinstance(masks := fields.get("rank_pattern"), dict):
        parts = ((*key.partition(".lora_E"), mask) for key, mask in masks.items())
        fields["rank_pattern"] = {new[old] + mark + rest: mask for old, mark, rest, mask in parts if old in new}
    elif config.type != "ADALORA" and (scaled := [(name_of(it), it.rank) for it in adapters if has_scale(it)]):
        fields = config.for_modules({new[it[0]]: (config.rank(*it), config.scale(*it)) for it in scaled})
    return json_file(fields)


def _is_convolution_ia3(adapter: Adapter) -> bool:
    """True for an IA3 of a convolution, whose shape does not tell whether it scales inputs or outputs."""
    return "ia3_l" in adapter.parts and len(adapter.parts["ia3_l"].shape) > 2


def _with_embedding_transposed(adapter: Adapter) -> Adapter:
    """Transpose an embedding's factors into ordinary ones. Its DoRA sets the lengths of columns."""
    parts = dict(adapter.parts)
    if not all(name in parts and len(parts[name].shape) == 2 for name in ("lora_embedding_A", "lora_embedding_B")):
        return adapter
    parts["up"], parts["down"] = (rows.transposed(parts.pop(f"lora_embedding_{it}")) for it in "AB")
    if lengths := parts.pop("magnitude", None):
        parts["dora_scale"] = replace(lengths, shape=(1, lengths.numel))
    return replace(adapter, parts=parts, is_peft=True)


def _with_singular_values(adapter: Adapter) -> Adapter:
    """Fold AdaLoRA's singular values, one for each rank, into the `down` factor."""
    parts = dict(adapter.parts)
    if "lora_E" not in parts or parts["lora_E"].numel != adapter.rank:
        return adapter
    values, down = parts.pop("lora_E"), parts["down"]

    def scaled(flat: torch.Tensor, factors: torch.Tensor) -> torch.Tensor:
        return flat.view(down.rows, -1) * factors[:, None]

    step = Whole(scaled, [down.values, values.values], down.numel, down.values.origin)
    return replace(adapter, parts=parts | {"down": PlainTensor(down.shape, FP32, step)})
