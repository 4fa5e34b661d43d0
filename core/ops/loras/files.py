"""Reading LoRAs as adapters under common layer names, and writing adapters back as one LoRA."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import size_text, some
from ...lora.adapters import Adapter, extra_keys, read_lora, spell_lora, unread_parts
from ...lora.metadata import joint_metadata
from ...lora.noted_scales import noted_scales, noting, without_notes
from ...lora.strength import require_no_settings
from ...lora.trainers import TRAINER, read_as_trained
from ...model.anatomy.lora_bases import Reading, bases_text, likeliest_readings
from ...model.state_dict import StateDict
from ...model.tensor import PlainTensor
from .mismatch import require_one_base, require_one_numbering
from .respelling import in_comfy_names
from .sums import settled

_NATIVE_PREFIXES = ("lora_unet_", "diffusion_model.")
_USUAL_PREFIXES = (*_NATIVE_PREFIXES, "lora_transformer_", "lycoris_", "transformer.", "unet.")


def adapters_of(lora: StateDict, socket: str, report: Report, for_diffusers: bool = False) -> list[Adapter]:
    if not lora.anatomy.of_kind("lora"):
        raise WeightloomError(
            f"`{socket}` must be a LoRA, and {lora.name} is none. Extract LoRA makes one from a model and its base."
        )
    adapters, doubled = read_as_trained(lora, report, for_diffusers)
    broken = [it.module.spelled for it in adapters if it.shape is None and not (it.kind and it.kind.needs_base)]
    if unread := unread_parts(lora, adapters):
        raise WeightloomError(
            f"{lora.name} has parts that Weightloom cannot read: {some(unread)}. ComfyUI's loader skips them. To do "
            "without them too, drop them with Select."
        )
    if doubled or broken:
        raise WeightloomError(
            f"{lora.name} has incomplete or doubled modules: {some(doubled + broken)}. If Select took a part of them "
            "away, change its `keys`. If not, get the file again."
        )
    return adapters


def sure_reading(readings: Sequence[Reading]) -> Reading | None:
    """The first reading, if all of them place every module alike."""
    return readings[0] if readings and all(it.places == readings[0].places for it in readings) else None


def with_common_names(
    loras: Sequence[StateDict], groups: Sequence[list[Adapter]], report: Report, label: str
) -> tuple[list[list[Adapter]], Reading | None]:
    """The adapters under ComfyUI's names, unless all already share one spelling that loaders know."""
    require_one_base(loras)
    require_one_numbering(loras)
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
                f"{bases_text(readings)}. Put Convert LoRA after each, and choose its `family`."
            )
        return _with_working_prefixes(groups, label), reading
    report.add("Names", f"ComfyUI's, for {bases_text(readings)}")
    return [[replace(it, is_peft=False) for it in in_comfy_names(group, reading, label)] for group in groups], reading


def _with_working_prefixes(groups: Sequence[list[Adapter]], label: str) -> list[list[Adapter]]:
    """For an unknown base: a LoRA that shares layers with one under ComfyUI's names gets ComfyUI's prefixes."""
    native = {it.module.layer for group in groups for it in group if it.module.prefix in _NATIVE_PREFIXES}
    return [
        in_comfy_names(group, None, label) if any(it.module.layer in native for it in group) else group
        for group in groups
    ]


def identity(adapter: Adapter) -> tuple[int | None, str, bool]:
    """A key that is equal for all adapters of one weight, once they have common names."""
    return adapter.module.encoder, adapter.module.layer, adapter.is_for_bias


def as_lora(
    adapters: Sequence[Adapter],
    loras: Sequence[StateDict],
    report: Report,
    label: str,
    *,
    keeps_extras: bool = True,
    if_larger: str = "Put Resize LoRA after this.",
) -> StateDict:
    """The adapters as one LoRA. Under kohya's names they get alpha tensors, unless the metadata holds the alphas."""
    require_no_settings(loras[0], list(adapters))
    is_peft = all(it.is_peft for it in adapters if "up" in it.parts)
    notes = _alpha_metadata(adapters, loras)
    adapters = [replace(settled(it, is_peft or bool(notes), label), is_peft=is_peft) for it in adapters]
    metadata = joint_metadata([lora.metadata for lora in loras], adapters)
    if any(it.is_lycoris for it in adapters):  # the prefix that told of LyCORIS may be gone
        metadata.setdefault(TRAINER, "lycoris.kohya")
    if notes:
        metadata = without_notes(metadata) | notes
    elif not is_peft:
        adapters = [_with_alpha(it) if "up" in it.parts else it for it in adapters]
    extras = {key: lora.tensors[key] for lora in reversed(loras) for key in extra_keys(lora)}
    if extras:
        fate = "Copied as they are" if keeps_extras else "Left out"
        report.warn(f"{fate}, since they belong to no layer and ComfyUI ignores them: {some(extras)}.")
    tensors = spell_lora(adapters) | (extras if keeps_extras else {})
    result = loras[0].edited(report, *loras[1:], tensors=tensors, metadata=metadata, side_files={})

    before = sum(lora.nbytes for lora in loras)
    report.add("Size", f"{size_text(before)} -> {size_text(result.nbytes)}")
    if result.nbytes > 4 * before:
        report.warn(f"The result is far larger, since a LoHa or LoKr takes more room in other forms. {if_larger}")
    new_keys = {key: next(iter(spell_lora([it]))) for it in adapters for key in it.keys}
    return result.numbered_as(dict.fromkeys(loras, new_keys))


def _alpha_metadata(adapters: Sequence[Adapter], loras: Sequence[StateDict]) -> dict[str, str]:
    """The sources' metadata of alphas, redone for the new names and ranks. Empty if a module has unequal ones."""
    with suppress(WeightloomError):  # `read_as_trained` has warned of a note that cannot be read
        noted = [(lora, noted_scales(lora, read_lora(lora)[0])) for lora in loras]
        scales = [
            {own.get(key, 1.0) for lora, own in noted for key in it.keys if key in lora.tensors} for it in adapters
        ]
        if all(len(it) == 1 for it in scales):
            source = next((lora for lora, own in noted if own), loras[0])
            return noting(source, [(adapter, it.pop()) for adapter, it in zip(adapters, scales, strict=True)])
    return {}


def _with_alpha(adapter: Adapter) -> Adapter:
    alpha = PlainTensor.of(torch.tensor(float(adapter.parts["down"].rows)), f"the alpha of {adapter.module.spelled}")
    return replace(adapter, parts={"alpha": alpha, **adapter.parts})
