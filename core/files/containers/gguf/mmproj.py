"""llama.cpp keeps the part of a text encoder that sees pictures in a second GGUF, with `mmproj` in its name."""

import math
import os
import re
from pathlib import Path

import torch

from ....basics.errors import WeightloomError
from ....basics.report import Report
from ....basics.source_file import SourceFile
from ....basics.wording import counted, some
from ....model import rows
from ....model.dtypes import FP32
from ....model.tensor import LazyTensor, PlainTensor
from ....steps.functions import Blockwise
from ..container import Metadata
from .entries import ARCHITECTURE, value_of
from .llama_names import EMBEDDING, Tensors, in_blocks, is_vision, plus, renamed
from .reader import MAGIC, read

_TYPE_SUFFIX = re.compile(r"[-_.]?(ud-)?(i?q[0-9]_[a-z0-9_-]{1,8}|b?f16|f32)?(-[0-9]+-of-[0-9]+)?\.gguf$")
_PATCHES, _SECOND_FRAME = "v.patch_embd.weight", "v.patch_embd.weight.1"
_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QWEN2 = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.post_ln": "visual.merger.ln_q",
    **{f"mm.{it}": f"visual.merger.mlp.{it}" for it in (0, 2)},
    **in_blocks(
        "v.blk", "visual.blocks", _QWEN_BLOCK | {f"ffn_{it}": f"mlp.{it}_proj" for it in ("gate", "up", "down")}
    ),
}
_QWEN3 = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    **in_blocks("v.blk", "visual.blocks", _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
    **in_blocks(
        "v.deepstack", "visual.deepstack_merger_list", {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    ),
}
_SIGLIP_BLOCK = {"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_SIGLIP_BLOCK |= {f"attn_{it}": f"self_attn.{it}_proj" for it in ("q", "k", "v", "out")}
_GEMMA3 = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.post_ln": "vision_model.post_layernorm",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    "mm.input_projection": "multi_modal_projector.mm_input_projection",
    **in_blocks("v.blk", "vision_model.encoder.layers", _SIGLIP_BLOCK),
}
_TABLES = {"qwen2vl": _QWEN2, "qwen3vl": _QWEN3, "gemma3": _GEMMA3}
_QWEN3_32B_WIDTH = 5120


def find_mmproj(entry: Path) -> SourceFile | None:
    """The mmproj file in a GGUF's folder whose name has that GGUF's, less its type. Of several, the shortest name."""
    own = entry.name.lower()
    if not own.endswith(".gguf") or "mmproj" in own:
        return None
    _, _, names = next(os.walk(entry.parent), ("", [], []))
    parts = ("mmproj", _TYPE_SUFFIX.sub("", own))
    found = [it for it in names if it.lower().endswith(".gguf") and all(part in it.lower() for part in parts)]
    found = [it for it in found if not it.startswith(".") and entry.with_name(it).is_file()]
    return SourceFile.at(entry.with_name(min(found, key=lambda it: (len(it), it)))) if found else None


def vision_from(
    file: SourceFile | None, text: Tensors, entries: Metadata, entry: Path, report: Report
) -> dict[str, LazyTensor]:
    """The tensors of the mmproj file under ComfyUI's names. Empty unless the text encoder lacks them."""
    architecture = str(value_of(entries, ARCHITECTURE))
    has_depth = isinstance(entries.get(f"{architecture}.block_count"), bytes)  # only a GGUF has typed entries
    is_from_llama_cpp = has_depth and EMBEDDING in text and text[EMBEDDING].shape
    if architecture not in _TABLES or not is_from_llama_cpp or any(map(is_vision, text)):
        return {}
    if file is None:
        name = f"{entry.name[: len(_TYPE_SUFFIX.sub('', entry.name.lower()))]}-mmproj.gguf"
        report.add("Vision", f"none. If this encoder is to see pictures, put its mmproj file beside it, as {name}")
        return {}
    if file.read(0, len(MAGIC)) != MAGIC:
        raise _misfit(file, "is no GGUF")
    width = text[EMBEDDING].shape[-1]
    stored = _with_feed_forwards_in_order(read(file).tensors)
    last = stored.get("mm.2.weight") or stored.get("mm.input_projection.weight")
    if not last or len(last.shape) != 2 or last.shape[architecture == "gemma3"] != width:
        raise _misfit(file, f"does not lead to the {width:,} channels of {entry.name}")
    if architecture != "gemma3":
        stored = _as_qwen_has_them(stored, file)
    vision = renamed(stored, _TABLES[architecture])
    if unknown := [key for key in vision if not is_vision(key)]:
        raise _misfit(file, f"has tensors that are no part of a `{architecture}` model: {some(unknown)}")
    report.add("Vision", f"{counted(len(vision), 'tensor')}, from {file.path.name}")
    if architecture == "qwen3vl" and width != _QWEN3_32B_WIDTH:  # ComfyUI tells the sizes apart by this prefix
        return {f"model.{key}": it for key, it in vision.items()}
    return {  # Gemma's projection is a bare parameter, and its norm is stored plus 1
        key.replace("projection.weight", "projection_weight"): plus(it, -1) if "soft_emb_norm" in key else it
        for key, it in vision.items()
    }


def _with_feed_forwards_in_order(tensors: Tensors) -> dict[str, LazyTensor]:
    """Early files have the names of `ffn_up` and `ffn_down` swapped."""
    down = tensors.get("v.blk.0.ffn_down.weight")
    if not down or len(down.shape) != 2 or down.shape[0] <= down.shape[1]:
        return dict(tensors)
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {".".join(other.get(part, part) for part in key.split(".")): it for key, it in tensors.items()}


def _as_qwen_has_them(tensors: Tensors, file: SourceFile) -> dict[str, LazyTensor]:
    """Join q, k and v, and the two frames of the patch embedding, and number the DeepStack mergers from 0."""
    result = dict(tensors)

    def taken(*keys: str) -> list[LazyTensor]:
        pieces = [result.pop(key) for key in keys if key in result]
        if len(pieces) < len(keys) or len({it.shape for it in pieces}) > 1 or not (pieces[0].shape and pieces[0].numel):
            raise _misfit(file, f"lacks a matching set of {some(keys)}")
        return pieces

    for key in [key for key in tensors if ".attn_q." in key]:
        pieces = taken(*(key.replace(".attn_q.", f".attn_{it}.") for it in "qkv"))
        result[key.replace(".attn_q.", ".attn_qkv.")] = rows.joined(pieces, f"{key} in {file.path.name}")
    result[_PATCHES] = _stacked(*taken(_PATCHES, _SECOND_FRAME))
    found = {key: match for key in result if (match := re.fullmatch(r"v\.deepstack\.([0-9]{1,9})(\..*)", key))}
    order = {block: place for place, block in enumerate(sorted({int(it[1]) for it in found.values()}))}
    names = {key: f"v.deepstack.{order[int(it[1])]}{it[2]}" for key, it in found.items()}
    return {names.get(key, key): it for key, it in result.items()}


def _stacked(first: LazyTensor, second: LazyTensor) -> PlainTensor:
    """A 3-D convolution from the 2-D ones of its two frames."""
    shape = (*first.shape[:2], 2, *first.shape[2:])
    kernels = math.prod(first.shape[:2])
    frames = [first.values, second.values]
    data = Blockwise(lambda *it: torch.cat(it, 1), frames, kernels, 2 * first.numel // kernels, frames[0].origin)
    return PlainTensor(shape, FP32, data)


def _misfit(file: SourceFile, fault: str) -> WeightloomError:
    return WeightloomError(
        f"{file.path} should be the vision part of the text encoder beside it, but it {fault}. "
        "Download both files from one release, or move this one away."
    )
