import json
from dataclasses import replace

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.wording import require_choice
from ...model.dtypes import E4M3
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, PlainTensor, QuantizedTensor
from ...quant import is_legacy
from ...quant.names import FULL_PRECISION, FULL_PRECISION_MARKER_SIZE, LEGACY_PARTS, MARKER, TAG, split_member

QUANT_LAYOUTS = ("auto", "legacy", "tagged")


def spell_out(state_dict: StateDict, layout: str, report: Report) -> dict[str, dict[str, PlainTensor]]:
    """For each key, the plain tensors that stand for it in a file. They belong in one shard."""
    require_choice("quant_layout", layout, QUANT_LAYOUTS)
    layers = {key: tensor for key, tensor in state_dict.tensors.items() if isinstance(tensor, QuantizedTensor)}
    if packed := next((key for key, tensor in layers.items() if isinstance(tensor, BlockTensor)), None):
        remedies = []
        if sum(it.kind != "other" for it in state_dict.anatomy.components) == 1:
            remedies.append("End the file's name in `.gguf`.")
        if layers[packed].decode:
            remedies.append("For another kind of file, put Cast with `dequantize` before this.")
        remedy = " ".join(remedies) or "Start from the unquantized model."
        raise WeightloomError(f"{packed} is {layers[packed].format}, which only a GGUF can hold. {remedy}")
    ours = _tagged(state_dict)
    misfit = next((key for key, tensor in ours.items() if not is_legacy(tensor.format)), None)
    if layout == "legacy" and misfit:
        raise WeightloomError(
            f"{misfit} is {ours[misfit].format}, and ComfyUI reads every layer of the legacy layout as "
            "fp8_e4m3fn with one scale. Set `quant_layout` to `auto` or `tagged`."
        )
    legacy = layout != "tagged" and fits_legacy(state_dict) and (layout == "legacy" or not keeps_tags(state_dict))
    if legacy and _has_mixed_matmul(state_dict):
        report.warn("The legacy layout has one `matmul` for all layers, so the fast ones are now at full precision.")
    if ours:
        report.add("Scales", "legacy layout" if legacy else "tagged layout, which ComfyUI 0.3.64 cannot read")
    if foreign := sorted({tensor.format for tensor in layers.values() if tensor.tag is None}):
        report.warn(f"Layers in {', '.join(foreign)} keep their own spelling, which stock ComfyUI does not decode.")

    groups = {
        key: {key: tensor} if isinstance(tensor, PlainTensor) else _layer(key, layers[key], legacy)
        for key, tensor in state_dict.tensors.items()
    }
    if legacy:
        groups |= _markers(state_dict, ours)
    _refuse_collisions(groups)
    return groups


def fits_legacy(state_dict: StateDict) -> bool:
    """True if every layer that ComfyUI reads is scaled e4m3fn, and none is in a VAE, whose loader reads only tags."""
    component_of = state_dict.anatomy.component_of
    return all(is_legacy(it.format) and component_of[key].kind != "vae" for key, it in _tagged(state_dict).items())


def keeps_tags(state_dict: StateDict) -> bool:
    """True if the legacy layout would lose the layers' `matmul`, or the keys of the release that they are like."""
    return _has_mixed_matmul(state_dict) or any(it.is_ours and it.was_tagged for it in _tagged(state_dict).values())


def without_need_of_tags(state_dict: StateDict) -> StateDict:
    """For a ComfyUI that reads no tags. If only some layers are fast, none is."""
    if not keeps_tags(state_dict):
        return state_dict
    extra = {FULL_PRECISION: True} if _has_mixed_matmul(state_dict) else {}
    layers = {
        key: replace(it, tag={**(it.tag or {}), **extra}, was_tagged=False) for key, it in _tagged(state_dict).items()
    }
    return replace(state_dict, tensors={**state_dict.tensors, **layers})


def _tagged(state_dict: StateDict) -> dict[str, QuantizedTensor]:
    return {key: it for key, it in state_dict.tensors.items() if isinstance(it, QuantizedTensor) and it.tag is not None}


def _has_mixed_matmul(state_dict: StateDict) -> bool:
    component_of = state_dict.anatomy.component_of
    tags = [it.tag or {} for key, it in _tagged(state_dict).items() if component_of[key].kind != "text"]
    return len({bool(tag.get(FULL_PRECISION)) for tag in tags}) > 1


def _layer(key: str, tensor: QuantizedTensor, legacy: bool) -> dict[str, PlainTensor]:
    layer, _ = split_member(key)
    names = LEGACY_PARTS if legacy and tensor.tag is not None else {}
    spelled = {key: tensor.codes} | {layer + names.get(name, name): part for name, part in tensor.parts.items()}
    if tensor.tag is not None and not legacy:
        spelled[layer + TAG] = PlainTensor.of_bytes(json.dumps(tensor.tag).encode(), layer + TAG)
    return spelled


def _markers(state_dict: StateDict, layers: dict[str, QuantizedTensor]) -> dict[str, dict[str, PlainTensor]]:
    """The marker tensors of the legacy layout, one under each model's prefix."""
    sizes: dict[str, int] = {}
    for key, tensor in layers.items():
        component = state_dict.anatomy.component_of[key]
        # Text encoders always multiply in full precision, and ComfyUI 0.3.64 loads theirs only if it is empty.
        asks = component.kind != "text" and (tensor.tag or {}).get(FULL_PRECISION)
        marker = component.model_prefix + MARKER
        sizes[marker] = max(FULL_PRECISION_MARKER_SIZE if asks else 0, sizes.get(marker, 0))
    return {key: {key: PlainTensor.of(torch.zeros(size, dtype=E4M3.carrier), key)} for key, size in sizes.items()}


def _refuse_collisions(groups: dict[str, dict[str, PlainTensor]]) -> None:
    owners: dict[str, str] = {}
    for key, group in groups.items():
        for name in group:
            if owners.setdefault(name, key) != key:
                raise WeightloomError(f"Both {owners[name]} and {key} need the name {name}. Rename or drop one.")
