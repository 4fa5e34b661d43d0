"""What the stock CLIP loader makes of files' tensors, judged without their data. Runs in ComfyUI's Python."""

import json
import re
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import comfy.sd
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor

Tensors = dict[str, torch.Tensor]

_FP8 = ("float8_e4m3fn", torch.float8_e4m3fn)
_FORMATS = {"legacy": _FP8, "tagged": _FP8, "int8": ("int8_tensorwise", torch.int8), "nvfp4": ("nvfp4", torch.uint8)}
_FOUR_BITS = ("nvfp4", "convrot_w4a4", "asym_w4a8_int8")
_LARGE_FILES = {"llama_tokenizer": "tokenizer.json", "qwen35_tokenizer": "vocab.json"}  # not in every copy


@dataclass
class Loaded:
    host_kinds: list[str | None] = field(default_factory=list)  # each file's member of `TEModel`
    host_class: str | None = None
    missing: list[str] = field(default_factory=list)  # these three are named as the network names them
    unexpected: list[str] = field(default_factory=list)
    misshapen: list[str] = field(default_factory=list)
    honoured: list[set[str]] = field(default_factory=list)  # each file's keys whose layers hold their scales
    error: Exception | None = None  # after a wrong shape, `missing` and `unexpected` are incomplete
    tokenizer_absent: bool = False  # this installation lacks a tokenizer's files; the weights were judged all the same
    network: torch.nn.Module | None = field(default=None, repr=False)


def load(files: Sequence[Tensors], clip_type: str, metadata: Sequence[dict[str, str]] | None = None) -> Loaded:
    """The tensors may be real or meta, and are left as they are. Tags, tokenizers and `scale_input` must be real."""
    loaded, files = Loaded(honoured=[set() for _ in files]), [_without_data(file) for file in files]
    try:
        headers = metadata or [{} for _ in files]
        given = [comfy.utils.convert_old_quants(dict(a), "", dict(b))[0] for a, b in zip(files, headers, strict=True)]
        with torch.device("meta"):  # some layers ignore the device that they are given
            _load(given, comfy.sd.CLIPType[clip_type], loaded)
    except Exception as error:
        loaded.error = loaded.error or error
        loaded.misshapen += re.findall(r"size mismatch for (\S+):", str(error))
    if loaded.network is not None:
        _inspect(files, loaded)
    return loaded


def quantized(tensors: Tensors, keys: Iterable[str], layout: str) -> Tensors:
    """The file with those weights spelled as `legacy` or `tagged` fp8, `int8`, or `nvfp4`."""
    out = dict(tensors)
    for key in keys:
        layer, (*rows, columns) = key.removesuffix("weight"), tensors[key].shape
        name, dtype = _FORMATS[layout]
        out[key] = torch.empty(*rows, columns // 2 if layout == "nvfp4" else columns, dtype=dtype, device="meta")
        if layout == "legacy":
            out |= {layer + "scale_weight": torch.ones(()), "scaled_fp8": torch.zeros(2, dtype=dtype)}
            continue
        out[layer + "comfy_quant"] = torch.tensor(list(json.dumps({"format": name}).encode()), dtype=torch.uint8)
        out[layer + "weight_scale"] = torch.ones(())
        if layout == "nvfp4":
            out[layer + "weight_scale"] = torch.empty(*rows, columns // 16, dtype=torch.float8_e4m3fn, device="meta")
            out[layer + "weight_scale_2"] = torch.ones(())
    return out


def _without_data(file: Tensors) -> Tensors:
    """Each weight gets a storage of its own, by which we know it again whatever the host calls it."""
    return {key: torch.empty_like(it, device="meta") if key.endswith("weight") else it for key, it in file.items()}


def _load(given: list[Tensors], clip_type: comfy.sd.CLIPType, loaded: Loaded) -> None:
    cpu = torch.device("cpu")
    options = {"initial_device": torch.device("meta"), "load_device": cpu, "offload_device": cpu}
    kinds = [comfy.sd.detect_te_model(file) for file in given]
    loaded.host_kinds = [kind and kind.name for kind in kinds]
    try:
        network = comfy.sd.load_text_encoder_state_dicts(given, None, clip_type, options).cond_stage_model
    except Exception as error:
        scopes = [frame.f_locals for frame, _ in traceback.walk_tb(error.__traceback__)]
        clip = next((scope["self"] for scope in scopes if isinstance(scope.get("self"), comfy.sd.CLIP)), None)
        if (network := getattr(clip, "cond_stage_model", None)) is None:  # it is built before the tokenizer
            raise
        loaded.tokenizer_absent = lacks_tokenizer_files(error)
        loaded.error = None if loaded.tokenizer_absent else error
    loaded.network, loaded.host_class = network, type(network).__name__
    for index, file in enumerate(given):
        if not kinds[index] and (kind := comfy.sd.detect_te_model(file)):  # OpenCLIP's names, converted by now
            loaded.host_kinds[index] = kind.name
    for file in given:  # the loader only logs these, so we repeat its last step, on the names that it has changed
        missing, unexpected = network.load_sd(file)
        loaded.missing += missing
        loaded.unexpected += unexpected


def lacks_tokenizer_files(error: Exception) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(_is_incomplete(frame.f_locals.get("tokenizer_path")) for frame, _ in frames)


def _is_incomplete(folder: object) -> bool:
    needed = isinstance(folder, str) and _LARGE_FILES.get(Path(folder).name)
    return bool(needed) and not Path(folder, needed).exists()


def _inspect(files: list[Tensors], loaded: Loaded) -> None:
    scaled = {
        file[key].untyped_storage(): (index, key)
        for index, file in enumerate(files)
        for key in file
        if key.endswith(".weight") and (key + "_scale" in file or key.removesuffix("weight") + "scale_weight" in file)
    }
    for name, layer in loaded.network.named_modules():
        weight, key = getattr(layer, "weight", None), f"{name}.weight".split("transformer.", 1)[-1]
        holds_scale = isinstance(weight, QuantizedTensor) and weight._params.scale is not None
        if holds_scale and (place := scaled.get(weight._qdata.untyped_storage())):
            loaded.honoured[place[0]].add(place[1])
        if hasattr(layer, "_orig_shape"):  # a mixed-precision layer takes any shape, or none, without complaint
            if weight is None:
                loaded.missing.append(key)
            elif _shape(layer) != tuple(layer._orig_shape):
                loaded.misshapen.append(key)


def _shape(layer: torch.nn.Module) -> tuple[int, ...]:
    *rows, columns = getattr(layer.weight, "_qdata", layer.weight).shape
    return (*rows, columns * 2 if getattr(layer, "quant_format", None) in _FOUR_BITS else columns)
