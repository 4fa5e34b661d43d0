"""What a LoRA means beyond its tensors.

Where the stock loader reads a file, we read it alike, and warn if its trainer meant something else. Where the stock
loader has no reading, we follow the trainer.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..basics.report import Report
from ..model.anatomy.lora_names import ModuleName
from ..model.config import PEFT_CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.functions import Whole
from .adapters import Adapter, read_lora
from .peft import PeftConfig

DIFFUSERS_ENTRY = "lora_adapter_metadata"
ALPHA_ENTRIES = ("alpha", "lora_alpha", "network_alpha", "ss_network_alpha")
_HEAD = 128  # rows, in MiniMax H3


def read_as_trained(lora: StateDict, report: Report, for_diffusers: bool = False) -> tuple[list[Adapter], list[str]]:
    """As `read_lora`. diffusers, unlike the stock loader, reads its own metadata."""
    adapters, doubled = read_lora(lora)
    if not any("alpha" in adapter.parts for adapter in adapters):
        if PEFT_CONFIG in lora.side_files:
            adapters = _scaled_by_peft(lora, adapters, report)
        elif for_diffusers and DIFFUSERS_ENTRY in lora.metadata:
            for prefix, config in _configs_in_metadata(lora):
                scales = _scales(config, prefix, adapters)
                adapters = [replace(it, scale=scales.get(it.module, it.scale)) for it in adapters]
        else:
            _warn_of_unused_alpha(lora, adapters, report)
    adapters = _with_heads_in_order(lora, adapters, report)
    is_control = "img_in.lora_A.weight" in lora.tensors and any("set_weight" in it.parts for it in adapters)
    return [_widening(it) if is_control else _without_unread_alpha(it) for it in adapters], doubled


def _scaled_by_peft(lora: StateDict, adapters: list[Adapter], report: Report) -> list[Adapter]:
    where = f"{PEFT_CONFIG} of {lora.name}"
    config = PeftConfig(parse_object(lora.side_file(PEFT_CONFIG), where), where)
    if config.base_change:
        raise WeightloomError(
            f"{lora.name} was trained with {config.base_change}, which first changes the base model, so on the usual "
            "base it would be far off. Ask its maker for a plain LoRA: PEFT's `save_pretrained` makes one with "
            "`path_initial_model_for_weight_conversion`. If your model is that changed base, set "
            f"`init_lora_weights` to true in {PEFT_CONFIG}."
        )
    scales = {
        it.module: config.scale(it.module.spelled.removeprefix("base_model.model."), it.rank)
        for it in adapters
        if it.rank
    }
    report.add("Alpha", f"{_spread(set(scales.values()))} times, from {PEFT_CONFIG}")
    return [replace(it, scale=scales.get(it.module, 1.0)) if it.rank or it.is_peft else it for it in adapters]


def _warn_of_unused_alpha(lora: StateDict, adapters: list[Adapter], report: Report) -> None:
    scales: set[float] = set()
    for prefix, config in _configs_in_metadata(lora):
        if config.base_change:
            report.warn(
                f"{lora.name} was trained with {config.base_change}, which first changes the base model. As in "
                "ComfyUI, that is not followed, so the result may be far off. Ask its maker for a plain LoRA."
            )
        try:
            scales.update(_scales(config, prefix, adapters).values())
        except WeightloomError:
            report.warn(f"As in ComfyUI, the alpha in the metadata of {lora.name} is not used. It may be too strong.")
    if scales - {1.0}:
        remedy = (
            "Multiply the strength, or its weight in Merge LoRAs, by that"
            if len(scales) == 1
            else "Convert LoRA to `diffusers` follows it"
        )
        report.warn(
            f"As in ComfyUI, the alpha in the metadata of {lora.name} is not used. Its trainer meant it "
            f"{_spread(scales)} times as strong. {remedy}."
        )


def _scales(config: PeftConfig, prefix: str, adapters: list[Adapter]) -> dict[ModuleName, float]:
    ours = (it for it in adapters if it.module.spelled.startswith(prefix))
    return {it.module: config.scale(it.module.spelled.removeprefix(prefix), it.rank) for it in ours if it.rank}


def _configs_in_metadata(lora: StateDict) -> Iterator[tuple[str, PeftConfig]]:
    """With the start of the modules that each is for."""
    if DIFFUSERS_ENTRY in lora.metadata:
        fields = {}
        with suppress(WeightloomError):
            fields = parse_object(lora.metadata[DIFFUSERS_ENTRY], lora.name)
        for prefix in sorted({it.removesuffix("lora_alpha") for it in fields if it.endswith("lora_alpha")} or {""}):
            yield prefix, PeftConfig({name.removeprefix(prefix): it for name, it in fields.items()}, lora.name)
        return
    for text in [lora.metadata[name] for name in ALPHA_ENTRIES if name in lora.metadata][:1]:
        with suppress(ValueError):  # such as "Dynamic"
            yield "", PeftConfig({"lora_alpha": float(text)}, lora.name)


def _spread(scales: set[float]) -> str:
    low, high = min(scales, default=1), max(scales, default=1)
    return f"{low:.4g}" if low == high else f"{low:.4g} to {high:.4g}"


def _with_heads_in_order(lora: StateDict, adapters: list[Adapter], report: Report) -> list[Adapter]:
    """DiffSynth trains MiniMax H3 with q, k and v interleaved head by head. Only it writes `.default.` there."""
    interleaved = [
        it
        for it in adapters
        if it.module.spelled.endswith(".attn.qkv_proj") and it.is_plain and it.parts["up"].rows % (3 * _HEAD) == 0
        if any(".lora_B.default." in key for key in it.keys)
    ]
    if not interleaved or not any(it.base.family_id == "minimax_h3" for it in lora.anatomy.lora_readings):
        return adapters
    if interleaved[0].module.prefix == "diffusion_model.":
        report.warn(
            f"{lora.name} looks like DiffSynth's, which orders the rows of qkv_proj by head. As in ComfyUI, that is "
            "not followed, so nearly all of them are misplaced. To follow it, remove `diffusion_model.` with Rename."
        )
        return adapters
    report.add("Followed", "DiffSynth's order of the rows of qkv_proj")
    modules = {it.module for it in interleaved}
    return [_by_projection(it) if it.module in modules and it.is_plain else it for it in adapters]


def _by_projection(adapter: Adapter) -> Adapter:
    up = adapter.parts["up"]

    def regrouped(flat: torch.Tensor) -> torch.Tensor:
        return flat.view(up.rows // (3 * _HEAD), 3, -1).transpose(0, 1)

    step = Whole(regrouped, [up.values], up.numel, up.values.origin)
    return replace(adapter, parts={**adapter.parts, "up": up.with_values(step)})


def _widening(adapter: Adapter) -> Adapter:
    """Black Forest Labs' control LoRAs give `img_in` more inputs, and only ComfyUI's own spelling says so."""
    if adapter.module.spelled != "img_in" or not (adapter.is_plain and adapter.shape):
        return adapter
    shape = PlainTensor.of(torch.tensor(adapter.shape), "the shape of img_in")
    return replace(adapter, parts={**adapter.parts, "reshape_weight": shape})


def _without_unread_alpha(adapter: Adapter) -> Adapter:
    """A LoKr of two whole matrices has no use for one, and LyCORIS then often stores infinity."""
    if not {"lokr_w1", "lokr_w2"} <= adapter.parts.keys():
        return adapter
    return replace(adapter, parts={name: part for name, part in adapter.parts.items() if name != "alpha"})
