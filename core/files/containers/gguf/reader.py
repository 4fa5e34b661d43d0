import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ....basics import limits
from ....basics.errors import WeightloomError
from ....basics.json_text import parse_object
from ....basics.report import Report
from ....basics.source_file import SourceFile
from ....model.dtypes import BY_NAME
from ....model.tensor import BlockTensor, LazyTensor, PlainTensor
from ....quant.gguf.blocks import block_tensor
from ....steps.sources import FileRange
from ...layers.join import join_layers
from ..container import Contents, Metadata, cut_off, damaged, is_shape
from .entries import ALIGNMENT, ARCHITECTURE, FILE_TYPE, SHAPE, Cursor, typed, value_of
from .llama_names import from_llama_cpp
from .shapes import with_comfy_shapes
from .types import PACKED_TYPES, PLAIN_TYPES, RECORD, RECORD_FORMAT, SIGNED_TWINS, UNKNOWN

MAGIC = b"GGUF"
# These describe the file that they are in, and no other.
OF_ONE_FILE = (ALIGNMENT, SHAPE, RECORD, "split.", "general.quantization_version")
_ANOTHER_PACKING = "comfy.gguf.quant."


class _Listed(NamedTuple):
    offset: int
    key: str
    shape: tuple[int, ...]
    type: int


def read(file: SourceFile) -> Contents[LazyTensor]:
    cursor = Cursor(file)
    _, version = cursor.number("I"), cursor.number("I")
    if version not in (2, 3):
        kind = "for big-endian machines" if version in (2 << 24, 3 << 24) else f"of version {version}"
        raise WeightloomError(f"{file.path} is a GGUF {kind}, which Weightloom does not read. Use another release.")
    tensor_count, entry_count = cursor.number("Q"), cursor.number("Q")
    limits.enforce(tensor_count, limits.TENSORS, "tensors", file.path)
    limits.enforce(entry_count, limits.GGUF_ENTRIES, "entries in its header", file.path)
    entries = {cursor.name(): cursor.value() for _ in range(entry_count)}
    listed = [_listed(file, cursor) for _ in range(tensor_count)]
    if len(entries) < entry_count or len({it.key for it in listed}) < tensor_count:
        raise damaged(file, "its header has a name twice")
    alignment = value_of(entries, ALIGNMENT) if ALIGNMENT in entries else 32
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise damaged(file, "its alignment is no power of two")

    start = cursor.position + -cursor.position % alignment
    tensors = {}
    listed.sort(key=lambda it: (it.offset, math.prod(it.shape)))
    for it, end in zip(listed, [*(it.offset for it in listed[1:]), None], strict=False):
        room = (file.size - start if end is None else end) - it.offset
        tensor = tensors[it.key] = _tensor(file, it, start + it.offset, room)
        if tensor.numel and start + it.offset + max(tensor.nbytes, 1) > file.size:
            raise cut_off(file, start + it.offset + max(tensor.nbytes, 1))
        if it.offset % alignment or (end is not None and not 0 <= room - tensor.nbytes < alignment + 2**16):
            raise damaged(file, f"{it.key} does not fill the place that its header gives it")
    return Contents(_restored(tensors, entries, file.path), "gguf", entries)


def _listed(file: SourceFile, cursor: Cursor) -> _Listed:
    key, rank = cursor.name(), cursor.number("I")
    limits.enforce(rank, limits.DIMENSIONS, f"dimensions in {key}", file.path)
    shape = tuple([cursor.number("Q") for _ in range(rank)][::-1])
    if not is_shape(shape):
        raise damaged(file, f"{key} has no valid shape")
    type, offset = cursor.number("I"), cursor.number("Q")
    return _Listed(offset, key, shape, type)


def _tensor(file: SourceFile, listed: _Listed, offset: int, room: int) -> LazyTensor:
    """Make a listed tensor. One of an unknown type is taken to fill its `room`, and to have rows of whole blocks."""
    _, key, shape, type = listed
    numel, width = math.prod(shape), shape[-1] if shape else 1
    origin = f"{key} in {file.path.name}"
    if type in PLAIN_TYPES:
        return PlainTensor(shape, PLAIN_TYPES[type], FileRange(file, offset, numel, PLAIN_TYPES[type].carrier, origin))
    name, block, block_bytes = PACKED_TYPES.get(type, (f"{UNKNOWN}{type}", width, 0))
    if not numel or width % block:
        raise damaged(file, f"{key} is {name}, but its rows are no whole blocks")
    nbytes = numel // block * block_bytes or max(room, 0)
    return block_tensor(name, block, shape, FileRange(file, offset, nbytes, torch.uint8, origin))


def _restored(tensors: Mapping[str, LazyTensor], entries: Metadata, where: object) -> dict[str, LazyTensor]:
    """Restore the original shapes and dtypes that the header's entries record."""
    record = parse_object(str(entries[RECORD]), f"The entry {RECORD} of {where}") if RECORD in entries else {}
    if record and record.get("format") != RECORD_FORMAT:
        raise WeightloomError(f"{where} was saved by a newer Weightloom. Update Weightloom.")
    dtypes, scalars = (found if isinstance(found := record.get(it), dict) else {} for it in ("dtypes", "scalars"))
    file_type = value_of(entries, FILE_TYPE)
    result = {}
    for key, tensor in tensors.items():
        shape = [] if key in scalars else value_of(entries, SHAPE + key) if SHAPE + key in entries else tensor.shape
        if not is_shape(shape) or math.prod(shape) != tensor.numel:
            raise WeightloomError(f"{where} is damaged: it records a shape that {key} cannot have. Download it again.")
        if isinstance(tensor, PlainTensor) and SIGNED_TWINS.get(name := str(dtypes.get(key))) == tensor.encoding:
            tensor = tensor.viewed_as(BY_NAME[name])
        if isinstance(tensor, BlockTensor) and type(file_type) is int and 0 <= file_type < 2**32:
            tensor = replace(tensor, file_type=file_type)
        result[key] = replace(tensor, shape=tuple(shape))
    return result


def join(
    tensors: Mapping[str, LazyTensor], entries: Metadata, config: Mapping[str, Any], where: object, report: Report
) -> tuple[dict[str, LazyTensor], dict[str, str | bytes]]:
    if (expected := value_of(entries, "split.tensors.count")) not in (None, len(tensors)):
        raise WeightloomError(
            f"{where} is a part of a split GGUF, with {len(tensors):,} of its {str(expected)[:20]} tensors. Put all "
            "the parts in one folder, under names that end like `-00001-of-00003.gguf`."
        )
    if any(name.startswith(_ANOTHER_PACKING) for name in entries):
        raise WeightloomError(
            f"{where} holds rotated integers that only one fork of ComfyUI-GGUF reads. Use another release."
        )
    # The first part of a split file has the entries for all.
    layers, entries = join_layers(_restored(tensors, entries, where), entries, config, where, report)
    joined, kept = from_llama_cpp(layers, entries, where)
    is_from_sd_cpp = value_of(entries, ARCHITECTURE) in (None, "", "pig", "cow")  # as ComfyUI-GGUF tells
    return with_comfy_shapes(joined, is_from_sd_cpp, report), {
        name: typed(value) if name == ARCHITECTURE or name.startswith("tokenizer.") else value
        for name, value in kept.items()
        if not name.startswith(OF_ONE_FILE)
    }
