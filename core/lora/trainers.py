"""What a LoRA means beyond its tensors.

Where the stock loader reads all of a file's tensors, we read it alike. Where it has no reading, or skips a part, we
follow the trainer. We also do where the file names a trainer whose formula the loader misses.
"""

from dataclasses import replace

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import spread_text
from ..model.config import PEFT_CONFIG
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.functions import Whole
from .adapters import Adapter, read_lora
from .noted_scales import DIFFUSERS_ENTRY, noted_configs, noted_scales
from .peft import as_peft_merges, changed_base, config_of, has_scale, require_readable

TRAINER = "ss_network_module"
_HEAD = 128  # rows, in MiniMax H3


def read_as_trained(lora: StateDict, report: Report, for_diffusers: bool = False) -> tuple[list[Adapter], list[str]]:
    """Read a LoRA as its trainer meant it. `for_diffusers` also applies the alpha in diffusers' metadata."""
    require_readable(lora)
    adapters, doubled = read_lora(lora)
    _require_real_numbers(lora, adapters)
    adapters = [it for it in adapters if it.rank != 0]  # training may drop all the ranks of a layer
    if not adapters:
        raise WeightloomError(f"{lora.name} has a rank of 0 in every layer, so it changes nothing. Leave it out.")
    config = config_of(lora)
    adapters = as_peft_merges(lora, adapters, config)
    if config and (scales := {it.scale for it in adapters if has_scale(it)}):
        report.add("Alpha", f"{spread_text(scales)} times, from {PEFT_CONFIG}")
    for _, noted in noted_configs(lora):
        if noted.base_change:
            raise changed_base(lora, noted, f"remove `{DIFFUSERS_ENTRY}` with Metadata")
    if for_diffusers and DIFFUSERS_ENTRY in lora.metadata:
        noted_for = noted_scales(lora, adapters)
        adapters = [replace(it, scale=noted_for.get(it.keys[0], it.scale)) for it in adapters]
    else:
        _warn_of_noted_scales(lora, adapters, report)
    adapters = _with_lycoris_marked(lora, _with_heads_in_order(lora, adapters, report), report)
    is_control = "img_in.lora_A.weight" in lora.tensors and any("set_weight" in it.parts for it in adapters)
    return [_widening(it) if is_control else _without_unread_alpha(it) for it in adapters], doubled


def _require_real_numbers(lora: StateDict, adapters: list[Adapter]) -> None:
    for key in (key for adapter in adapters for key in adapter.keys):
        tensor = lora.tensors[key]
        if isinstance(tensor, PlainTensor) and not (tensor.dtype.is_real or "int" in tensor.encoding):
            raise WeightloomError(
                f"{lora.name} is damaged: {key} is {tensor.encoding}, and no real number. Download it again."
            )


def _warn_of_noted_scales(lora: StateDict, adapters: list[Adapter], report: Report) -> None:
    unused = f"As in ComfyUI, the alpha in the metadata of {lora.name} is not used."
    try:
        scales = set(noted_scales(lora, adapters).values())
    except WeightloomError:
        report.warn(f"{unused} Its trainer may have meant another strength.")
        return
    if scales - {1.0}:
        if len(scales) == 1:
            remedy = "Multiply the strength, or its weight in Merge LoRAs, by that"
        else:
            remedy = "Convert LoRA to `diffusers` follows it"
        report.warn(f"{unused} Its trainer meant it {spread_text(scales)} times as strong. {remedy}.")


def _with_lycoris_marked(lora: StateDict, adapters: list[Adapter], report: Report) -> list[Adapter]:
    """Mark the adapters that need LyCORIS's formulas: ComfyUI differs on OFT's limit and on DoRA's lengths."""
    is_theirs = lora.metadata.get(TRAINER, "").startswith(("lycoris", "networks.oft"))

    def differs(adapter: Adapter) -> bool:
        has_limit = {"oft_blocks", "alpha"} <= adapter.parts.keys()
        is_by_row = "dora_scale" in adapter.parts and adapter.parts["dora_scale"].rows > 1
        return (has_limit or is_by_row) and (is_theirs or adapter.module.prefix == "lycoris_")

    if any(map(differs, adapters)):
        report.add("Followed", "the trainer's own formula, from which ComfyUI's LoRA loader differs")
    return [replace(it, is_lycoris=differs(it)) for it in adapters]


def _with_heads_in_order(lora: StateDict, adapters: list[Adapter], report: Report) -> list[Adapter]:
    """Undo DiffSynth's per-head interleaving of q, k and v in MiniMax H3. Only DiffSynth writes `.default.` there."""
    interleaved = [
        it
        for it in adapters
        if it.module.spelled.endswith(".attn.qkv_proj") and it.is_plain and it.parts["up"].rows % (3 * _HEAD) == 0
        if any(".lora_B.default." in key for key in it.keys)
    ]
    if not interleaved or not any(it.base.family_id == "minimax_h3" for it in lora.anatomy.lora_readings):
        return adapters
    if interleaved[0].module.prefix == "diffusion_model.":
        raise WeightloomError(
            f"{lora.name} looks like DiffSynth's, which orders the rows of qkv_proj by head, so ComfyUI misplaces "
            "nearly all of them. To put them in order, remove the prefix `diffusion_model.` with Rename. If someone "
            "has done that for ComfyUI already, remove the segment `default` instead."
        )
    report.add("Followed", "DiffSynth's order of the rows of qkv_proj")
    modules = {it.module for it in interleaved}
    return [_deinterleaved(it) if it.module in modules and it.is_plain else it for it in adapters]


def _deinterleaved(adapter: Adapter) -> Adapter:
    up = adapter.parts["up"]

    def regrouped(flat: torch.Tensor) -> torch.Tensor:
        return flat.view(up.rows // (3 * _HEAD), 3, -1).transpose(0, 1)

    step = Whole(regrouped, [up.values], up.numel, up.values.origin)
    return replace(adapter, parts={**adapter.parts, "up": up.with_values(step)})


def _widening(adapter: Adapter) -> Adapter:
    """Add the `reshape_weight` that Black Forest Labs' control LoRAs lack, though they give `img_in` more inputs."""
    if adapter.module.spelled != "img_in" or not (adapter.is_plain and adapter.shape):
        return adapter
    shape = PlainTensor.of(torch.tensor(adapter.shape), "the shape of img_in")
    return replace(adapter, parts={**adapter.parts, "reshape_weight": shape})


def _without_unread_alpha(adapter: Adapter) -> Adapter:
    """Drop the alpha of an unfactored LoKr. It is unused, and LyCORIS often stores infinity there."""
    if not {"lokr_w1", "lokr_w2"} <= adapter.parts.keys():
        return adapter
    return replace(adapter, parts={name: part for name, part in adapter.parts.items() if name != "alpha"})
