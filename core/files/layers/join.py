from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ...basics.errors import WeightloomError
from ...basics.json_text import parse_object
from ...basics.report import Report
from ...basics.wording import counted
from ...engine import read_whole
from ...engine.bits import as_bytes
from ...model.dtypes import BF16
from ...model.prefixes import DIFFUSION
from ...model.tensor import LazyTensor, PlainTensor
from ...quant import StoredLayer, read_layer
from ...quant.names import (
    BLOCK_SCALE,
    FULL_PRECISION_MARKER_SIZE,
    HEADER,
    LEGACY_PARTS,
    MARKER,
    SCALE,
    TAG,
    TENSOR_SCALE,
    split_member,
)
from ...quant.opaque import FOREIGN_SIGNS
from ...quant.stored import MOST_TAG_BYTES
from .stale_scales import LEFTOVERS, find_stale

_TAG_TYPES = ("uint8", "int8", "fp16", "bf16", "fp32")  # a converter may cast a tag like any other tensor
_CODES = ("weight", "qweight", "weight_packed", "weight._data", "weight._data._data", "W_q", "_weight_qdata")
_SIGNS = {TAG, SCALE, BLOCK_SCALE, TENSOR_SCALE, LEGACY_PARTS[SCALE], "weight_s_rel", "scales", "scale", *FOREIGN_SIGNS}


def join_layers(
    tensors: Mapping[str, LazyTensor],
    metadata: Mapping[str, str | bytes],
    config: Mapping[str, Any],
    where: object,
    report: Report,
) -> tuple[dict[str, LazyTensor], dict[str, str | bytes]]:
    """Join each quantized layer's entries into one tensor, and drop the list of those layers from the metadata."""
    markers = {key.removesuffix(MARKER): tensor for key, tensor in tensors.items() if _leaf(key) == MARKER}
    listed = _header_tags(metadata, where)
    layers = _find_layers(tensors, listed)
    tags = {layer: listed.get(layer.removeprefix(DIFFUSION)) for layer in layers} | _read_tags(layers)
    settings = config.get("quantization_config")

    joined = {key: tensor for key, tensor in tensors.items() if _leaf(key) != MARKER}
    declared = {layer for layer in layers if tags[layer] is not None or layer.startswith(tuple(markers))}
    if stale := find_stale(layers, declared):
        how_many = counted(len(stale), "layer")
        report.add("Left out", f"the old scales of {how_many} whose weights are no longer quantized")
    for layer in stale:
        del layers[layer]
        for name in LEFTOVERS:
            joined.pop(layer + name, None)
    for layer, members in layers.items():
        codes_name = next((name for name in _CODES if name in members), None)
        if codes_name is None:
            raise WeightloomError(
                f"{where} has {layer}{next(iter(members), TAG)} but no {layer}weight. "
                "It is a part of a model: load the whole set of shards, by its index."
            )
        for name in {*members, TAG} - {codes_name}:
            joined.pop(layer + name, None)
        codes = members.pop(codes_name)
        marker = markers.get(max((prefix for prefix in markers if layer.startswith(prefix)), key=len, default=""))
        allows_fp8_products = marker is not None and marker.numel != FULL_PRECISION_MARKER_SIZE
        stored = StoredLayer(codes, members, tags.get(layer), codes_name, settings, allows_fp8_products)
        joined[layer + codes_name] = read_layer(stored)
    return joined, {key: value for key, value in metadata.items() if key != HEADER}


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _find_layers(tensors: Mapping[str, LazyTensor], listed: Mapping[str, Any]) -> dict[str, dict[str, PlainTensor]]:
    modules: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer, name = split_member(key)
        if name not in ("bias", MARKER):
            modules[layer][name] = tensor
    return {
        layer: {name: _unpacked(it) for name, it in members.items()}
        for layer, members in modules.items()
        if _is_quantized(members, layer.removeprefix(DIFFUSION) in listed)
    }


def _is_quantized(members: Mapping[str, LazyTensor], is_listed: bool) -> bool:
    signs = _SIGNS & members.keys()
    if signs <= {"scale", "scales", "biases"}:  # also the names of ordinary weights
        weight = members.get("weight")
        is_narrow = isinstance(weight, PlainTensor) and (weight.dtype.bits <= 8 or not weight.dtype.is_real)
        return is_narrow and (is_listed or bool(signs))
    return True


def _unpacked(tensor: LazyTensor) -> PlainTensor:
    """Decode a member of a layer that a converter has packed into GGUF's blocks."""
    if isinstance(tensor, PlainTensor):
        return tensor
    return PlainTensor(tensor.shape, BF16, tensor.values, is_rounded=False, has_grown=True)


def _header_tags(metadata: Mapping[str, str | bytes], where: object) -> dict[str, Any]:
    """The tags in the metadata, by layer. The model's prefix is stripped, since only some tools write it."""
    if HEADER not in metadata:
        return {}
    listed = parse_object(metadata[HEADER], f"The metadata {HEADER} of {where}").get("layers")
    if not isinstance(listed, dict):
        raise WeightloomError(f"{where}: its metadata {HEADER} lists no layers. Download the model again.")
    return {
        f"{name}.".removeprefix(DIFFUSION): tag if isinstance(tag, dict) else {"format": tag}
        for name, tag in listed.items()
    }


def _read_tags(layers: Mapping[str, dict[str, PlainTensor]]) -> dict[str, Any]:
    """Parse the tag tensors and remove them from their layers. An unreadable one stays, to be copied as it is."""
    steps = {
        layer: members[TAG].data
        for layer, members in layers.items()
        if TAG in members and members[TAG].encoding in _TAG_TYPES and 0 < members[TAG].numel <= MOST_TAG_BYTES
    }
    tags = {}
    for layer, text in read_whole(steps).items():
        try:
            tags[layer] = parse_object(bytes(as_bytes(text.to(torch.uint8))), layer)
        except WeightloomError:
            continue
        del layers[layer][TAG]
    return tags
