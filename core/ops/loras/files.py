"""From LoRA files to adapters that speak of the same layers, and back to one file."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import counted, size_text, some
from ...lora.adapters import Adapter, spell_lora
from ...lora.metadata import joint_metadata
from ...lora.trainers import read_as_trained
from ...model.anatomy.lora_bases import Reading, described, likeliest_readings
from ...model.renumbering import carried
from ...model.state_dict import StateDict
from ...model.tensor import PlainTensor
from .respelling import in_comfy_names
from .sums import settled

_USUAL_PREFIXES = ("lora_unet_", "lora_transformer_", "lycoris_", "diffusion_model.", "transformer.", "unet.")


def adapters_of(lora: StateDict, socket: str, report: Report) -> list[Adapter]:
    """All of it, or it stops."""
    if not lora.anatomy.of_kind("lora"):
        raise WeightloomError(
            f"`{socket}` must be a LoRA, and {lora.name} is none. Extract LoRA makes one from a model and its base."
        )
    adapters, unknown = read_as_trained(lora, report)
    unknown += [it.module.spelled for it in adapters if it.shape is None and not (it.kind and it.kind.needs_base)]
    if unknown:
        raise WeightloomError(
            f"{lora.name} has {counted(len(unknown), 'part')} that are incomplete or of no kind that Weightloom "
            f"knows: {some(unknown)}. Leave them out with Select and `!`, or get the file again."
        )
    return adapters


def sure_reading(readings: Sequence[Reading]) -> Reading | None:
    """Several are as good as one if they place every module alike."""
    return readings[0] if readings and all(it.places == readings[0].places for it in readings) else None


def aligned(
    loras: Sequence[StateDict], groups: Sequence[list[Adapter]], report: Report, label: str
) -> tuple[list[list[Adapter]], Reading | None]:
    """Under ComfyUI's names, unless all share one spelling that loaders know."""
    _require_one_base(loras)
    readings = likeliest_readings({key: it for lora in loras for key, it in lora.tensors.items()})
    reading, modules = sure_reading(readings), [it.module for group in groups for it in group]
    prefixes = {it.prefix for it in modules if it.text_encoder is None}
    is_mixed = any(it.is_mixed for it in readings[:1])
    if not is_mixed and len(prefixes) < 2 and prefixes <= set(_USUAL_PREFIXES):
        return list(groups), reading
    if reading is None or not (is_mixed or reading.has_its_width):
        if is_mixed:
            raise WeightloomError(
                f"{some([it.name for it in loras])} name their layers in different ways, and could be for "
                f"{described(readings)}. Put Convert LoRA after each, and choose its `family`."
            )
        return list(groups), reading
    report.add("Names", f"ComfyUI's, for {described(readings)}")
    return [[replace(it, is_peft=False) for it in in_comfy_names(group, reading, label)] for group in groups], reading


def identity(adapter: Adapter) -> tuple[int | None, str, bool]:
    """The same for adapters of one weight, once they are aligned."""
    return adapter.module.encoder, adapter.module.layer, adapter.is_for_bias


def as_lora(adapters: Sequence[Adapter], loras: Sequence[StateDict], report: Report, label: str) -> StateDict:
    """PEFT's endings have no alpha beside them, and kohya's always do."""
    is_peft = all(it.is_peft for it in adapters if "up" in it.parts)
    adapters = [replace(settled(it, is_peft, label), is_peft=is_peft) for it in adapters]
    metadata = joint_metadata([lora.metadata for lora in loras], adapters)
    adapters = [it if is_peft or "up" not in it.parts else _with_alpha(it) for it in adapters]
    sources = frozenset(file for lora in loras for file in lora.sources)
    result = loras[0].edited(report, tensors=spell_lora(adapters), metadata=metadata, side_files={}, sources=sources)

    before = sum(lora.nbytes for lora in loras)
    report.add("Size", f"{size_text(before)} -> {size_text(result.nbytes)}")
    if result.nbytes > 4 * before:
        report.warn(
            "The result is far larger, since some layers now hold their full difference. Put Resize LoRA after this."
        )
    new_keys = {key: next(iter(spell_lora([it]))) for it in adapters for key in it.keys}
    records = [carried(lora.renumbered, lora.anatomy, result.anatomy, new_keys) for lora in loras]
    if len(set(records)) > 1:
        report.warn(
            "These LoRAs were not pruned alike, so unlike blocks may meet. Merge first, then prune, or prune each "
            "with the same `keep`."
        )
    return replace(result, renumbered=records[0])


def _with_alpha(adapter: Adapter) -> Adapter:
    alpha = PlainTensor.of(torch.tensor(float(adapter.parts["down"].rows)), f"the alpha of {adapter.module.spelled}")
    return replace(adapter, parts={"alpha": alpha, **adapter.parts})


def _require_one_base(loras: Sequence[StateDict]) -> None:
    """Relatives such as Flux and Chroma share their LoRAs."""
    known = [(lora, its) for lora in loras if (its := [it for it in lora.anatomy.lora_readings if it.has_its_width])]
    for (one, ours), (other, theirs) in pairwise(known):
        joint = likeliest_readings({**one.tensors, **other.tensors}, (it.base for it in (*ours, *theirs)))
        layers = {layer for it in (ours[0], theirs[0]) for layer in it.places}
        same_width = {it.base.width for it in ours} & {it.base.width for it in theirs}
        if not (same_width and joint and layers <= joint[0].places.keys()):
            raise WeightloomError(
                f"{one.name} is for {described(ours)}, and {other.name} is for {described(theirs)}. Pick LoRAs that "
                "were made for one model."
            )
