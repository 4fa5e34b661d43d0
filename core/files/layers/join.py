import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from ...basics.errors import WeightloomError
from ...basics.json_text import parse_object
from ...engine import stream
from ...engine.bits import as_bytes
from ...model.dtypes import INT8, UINT8
from ...model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ...quant.blocks import BLOCK_FORMATS
from ...quant.names import (
    BLOCK_SCALE,
    FULL_PRECISION,
    HEADER,
    INPUT_SCALE,
    LEGACY_PARTS,
    MARKER,
    SCALE,
    TAG,
    TAG_FORMATS,
    split_member,
)
from ...quant.scaled import times_scales
from ...steps.scales import MultiplyByScales

_DEFAULT_BLOCK = (128, 128)
_MOST_TAG_BYTES = 10_000
_PLAIN_TAG_FIELDS = {"format", FULL_PRECISION, "per_row", "orig_dtype", "orig_shape"}
# A part that gives away another tool's format, and that format's name.
_FOREIGN = {
    "weight.absmax": "bitsandbytes 4-bit",
    "SCB": "bitsandbytes int8",
    "qzeros": "GPTQ or AWQ",
    "wscales": "Nunchaku",
    "weight_packed": "compressed-tensors",
    "weight._data": "quanto",
    "weight._data._data": "quanto",
    "biases": "MLX",
    "W_q": "HQQ",
    "qweight": "packed integers",
}
_CODES = ("weight", "qweight", "weight_packed", "weight._data", "weight._data._data", "W_q")
_SIGNS = {TAG, SCALE, BLOCK_SCALE, LEGACY_PARTS[SCALE], "weight_s_rel", "scales", "scale", *_FOREIGN}
_CURRENT_NAME = {old: new for new, old in LEGACY_PARTS.items()}


def join_layers(
    tensors: Mapping[str, PlainTensor], metadata: Mapping[str, str], config: Mapping[str, Any], where: object
) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """One tensor for each quantized layer, and the metadata less its record of them."""
    markers = {key.removesuffix(MARKER): tensor for key, tensor in tensors.items() if _leaf(key) == MARKER}
    layers = _find_layers(tensors)
    tags = _header_tags(metadata, layers, where) | _read_tags(layers)
    settings = config.get("quantization_config")

    joined: dict[str, LazyTensor] = {key: tensor for key, tensor in tensors.items() if _leaf(key) != MARKER}
    for layer, members in layers.items():
        codes_name = next((name for name in _CODES if name in members), None)
        if codes_name is None:
            raise WeightloomError(
                f"{where} has {layer}{next(iter(members), TAG)} but no {layer}weight. "
                "It is a part of a model: load the whole set of shards, by its index."
            )
        for name in {*members, TAG} - {codes_name}:
            joined.pop(layer + name, None)
        foreign = next((name for sign, name in _FOREIGN.items() if sign in members), None)
        codes = members.pop(codes_name)
        marker = markers.get(max((prefix for prefix in markers if layer.startswith(prefix)), key=len, default=""))
        if foreign:
            joined[layer + codes_name] = QuantizedTensor(codes.shape, foreign, codes, members, tags.get(layer))
        else:
            joined[layer + codes_name] = _join(codes, members, tags.get(layer), marker, settings)
    return joined, {key: value for key, value in metadata.items() if key != HEADER}


def _leaf(key: str) -> str:
    return key.rpartition(".")[2]


def _find_layers(tensors: Mapping[str, PlainTensor]) -> dict[str, dict[str, PlainTensor]]:
    modules: dict[str, dict[str, PlainTensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        layer, name = split_member(key)
        if name not in ("bias", MARKER):
            modules[layer][name] = tensor
    return {layer: members for layer, members in modules.items() if _is_quantized(members)}


def _is_quantized(members: Mapping[str, PlainTensor]) -> bool:
    signs = _SIGNS & members.keys()
    if signs <= {"scale", "scales", "biases"}:  # also the names of ordinary weights
        weight = members.get("weight")
        return bool(signs) and weight is not None and (weight.dtype.bits <= 8 or not weight.dtype.is_real)
    return True


def _header_tags(metadata: Mapping[str, str], layers: Mapping[str, Any], where: object) -> dict[str, Any]:
    if HEADER not in metadata:
        return {}
    listed = parse_object(metadata[HEADER], f"The metadata {HEADER} of {where}").get("layers")
    if not isinstance(listed, dict):
        raise WeightloomError(f"{where}: its metadata {HEADER} lists no layers. Download the model again.")
    # Tools disagree on whether the names here carry the model's prefix.
    prefix = "model.diffusion_model."
    bare = {
        f"{name}.".removeprefix(prefix): tag if isinstance(tag, dict) else {"format": tag}
        for name, tag in listed.items()
    }
    return {layer: bare[layer.removeprefix(prefix)] for layer in layers if layer.removeprefix(prefix) in bare}


def _read_tags(layers: Mapping[str, dict[str, PlainTensor]]) -> dict[str, Any]:
    """The tags that can be read. They leave their layers; an unreadable one stays, to be copied as it is."""
    steps = {
        layer: members[TAG].data
        for layer, members in layers.items()
        if TAG in members and members[TAG].dtype is UINT8 and members[TAG].numel <= _MOST_TAG_BYTES
    }
    texts: dict[str, bytes] = {}

    def keep(layer: str, start: int, chunk: torch.Tensor) -> None:
        texts[layer] = bytes(as_bytes(chunk))

    if steps:
        stream(steps, keep, workers=1)
    tags = {}
    for layer, text in texts.items():
        try:
            tags[layer] = parse_object(text, layer)
        except WeightloomError:
            continue
        del layers[layer][TAG]
    return tags


def _join(
    codes: PlainTensor, parts: dict[str, PlainTensor], tag: Any, marker: PlainTensor | None, settings: Any
) -> LazyTensor:
    def undecodable(name: str) -> QuantizedTensor:
        return QuantizedTensor(codes.shape, name, codes, parts, tag)

    if TAG in parts:
        return undecodable("a format with an unreadable tag")
    if tag is not None and (name := _unusual(tag, codes)):
        packed = len(codes.shape) == 2 and name in ("nvfp4", "convrot_w4a4", "asym_w4a8_int8")
        shape = (codes.shape[0], 2 * codes.shape[1]) if packed else codes.shape
        decode = next(
            (it.decode for it in BLOCK_FORMATS if it.format.name == name and it.can_read(shape, codes, parts)), None
        )
        return QuantizedTensor(shape, name, codes, parts, tag, decode)

    renamed = {_CURRENT_NAME.get(name, name): part for name, part in parts.items()}
    scale_name = BLOCK_SCALE if BLOCK_SCALE in parts else SCALE
    scale = renamed.get(scale_name)
    understood = len(renamed) == len(parts) and renamed.keys() <= {scale_name, INPUT_SCALE}
    tile = _tile(codes, scale, scale_name, settings) if scale and scale.dtype.is_real and understood else None
    if scale is None or tile is None or not (codes.dtype.is_real or codes.dtype is INT8):
        return undecodable(f"{codes.dtype.name} codes with {', '.join(parts)}")
    if codes.dtype.bits > 8:  # a layer that its converter left wide, but gave a scale
        return codes.with_values(MultiplyByScales(codes.values, scale.values, math.prod(codes.shape[1:]), tile))

    kind = "scaled" if scale.numel == 1 else "per_row" if tile[0] == 1 and scale.numel == codes.shape[0] else "blocks"
    comfy_can_load = scale_name == SCALE and (kind == "scaled" or (kind == "per_row" and codes.dtype is INT8))
    if tag is None and settings is None and comfy_can_load and codes.dtype in TAG_FORMATS:
        tag = {"format": TAG_FORMATS[codes.dtype]}
        if codes.dtype is not INT8 and (marker is None or marker.numel == 2):
            tag[FULL_PRECISION] = True
    if tag is None:  # it stays in the spelling of the tool that reads it
        scale_name = next(name for name in parts if _CURRENT_NAME.get(name, name) == scale_name)
        renamed = parts
    decode = partial(times_scales, part=scale_name, tile=tile)
    return QuantizedTensor(codes.shape, f"{codes.dtype.name}_{kind}", codes, renamed, tag, decode)


def _unusual(tag: Mapping[str, Any], codes: PlainTensor) -> str:
    """The name of a tagged format that is more than codes times a scale; empty if it is not."""
    params = tag.get("params")
    fields = {**(params if isinstance(params, dict) else {}), **tag}
    name = str(tag.get("format"))[:80]
    if name != TAG_FORMATS.get(codes.dtype):
        return f"{name} in {codes.dtype.name} codes" if name in TAG_FORMATS.values() else name
    if fields.get("convrot"):
        group = fields.get("convrot_groupsize", 256)
        return "int8_rotated" if group == 256 else f"int8_rotated in groups of {str(group)[:20]}"
    unknown = [field for field, value in fields.items() if value and field not in _PLAIN_TAG_FIELDS]
    unknown = [field for field in unknown if field not in ("params", "convrot_groupsize")]
    return f"{name} with {unknown[0][:80]}" if unknown else ""


def _tile(codes: PlainTensor, scale: PlainTensor, scale_name: str, settings: Any) -> tuple[int, int] | None:
    """The rows and columns that share each scale; None if the shapes do not say."""
    if scale.numel == 1:
        return (1, 1)
    if len(codes.shape) != 2 or not codes.numel:
        return None
    rows, columns = codes.shape
    if scale_name == SCALE and scale.shape in ((rows,), (rows, 1)):
        return (1, columns)
    match settings.get("weight_block_size") if isinstance(settings, dict) else None:
        case [int() as height, int() as width] if height > 0 and width > 0:
            block = (height, width)
        case _:
            block = _DEFAULT_BLOCK
    fits = scale.shape == (-(-rows // block[0]), -(-columns // block[1]))
    return block if fits and scale_name == BLOCK_SCALE else None
