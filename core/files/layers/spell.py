import json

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
    ours = {key: tensor for key, tensor in layers.items() if tensor.tag is not None}
    misfit = next((key for key, tensor in ours.items() if not is_legacy(tensor.format)), None)
    if layout == "legacy" and misfit:
        raise WeightloomError(
            f"{misfit} is {ours[misfit].format}, and ComfyUI reads every layer of the legacy layout as "
            "fp8_e4m3fn with one scale. Set `quant_layout` to `auto` or `tagged`."
        )
    is_in_vae = any(state_dict.anatomy.component_of[key].kind == "vae" for key in ours)  # its loader reads only tags
    legacy = layout != "tagged" and not misfit and not is_in_vae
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
