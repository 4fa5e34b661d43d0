"""The safetensors container, with plain file I/O: the library cannot stream a write, and maps files to read them."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...basics import limits
from ...basics.errors import WeightloomError
from ...basics.json_text import parse_object
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import counted
from ...model.dtypes import BY_CODE, DTYPES
from ...model.tensor import PlainTensor
from ...steps.sources import FileRange
from ..layers.join import join_layers
from ..layers.spell import spell_out
from .container import Container, Contents, Metadata, Placement, check_keys, cut_off, damaged, is_count, is_shape
from .stock_loader import STOCK, has_separate_scales

_METADATA = "__metadata__"
_RANK = {dtype: rank for rank, dtype in enumerate(DTYPES)}


def _recognises(head: bytes) -> bool:
    """Look for a length and then a JSON object. A GGUF of 123 tensors has a brace in the same place."""
    return head[5:8] == b"\0\0\0" and head[8:].lstrip().startswith(b"{") and not head.startswith(b"GGUF")


def _read(file: SourceFile) -> Contents[PlainTensor]:
    header_size = int.from_bytes(file.read(0, 8), "little")
    limits.enforce(header_size, limits.HEADER_BYTES, "bytes of header", file.path)
    data_start = 8 + header_size
    if data_start > file.size:
        raise cut_off(file, data_start)
    header = parse_object(file.read(8, header_size).rstrip(b"\0"), f"The header of {file.path}", limits.HEADER_BYTES)
    metadata = _metadata(file, header.pop(_METADATA, None))
    check_keys(list(header), file.path)

    entries = sorted((_extent(file, key, entry), key) for key, entry in header.items())
    tensors, end = {}, 0
    for (begin, stop), key in entries:
        if begin != end:
            raise damaged(file, f"{key} begins at byte {begin:,}, but the tensor before it ends at {end:,}")
        dtype, end = BY_CODE[header[key]["dtype"]], stop
        numel = (stop - begin) // dtype.carrier.itemsize
        data = FileRange(file, data_start + begin, numel, dtype.carrier, f"{key} in {file.path.name}")
        tensors[key] = PlainTensor(tuple(header[key]["shape"]), dtype, data)

    report = Report()
    if (extra := file.size - data_start - end) < 0:
        raise cut_off(file, data_start + end)
    if extra:
        report.warn(f"{file.path.name} has {counted(extra, 'byte')} after its last tensor, which a save leaves out.")
    return Contents(tensors, CONTAINER.name, metadata, report)


def _metadata(file: SourceFile, found: Any) -> dict[str, str | bytes]:
    if found is not None and not isinstance(found, dict):
        raise damaged(file, "its metadata is not a JSON object")
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in (found or {}).items()}


def _extent(file: SourceFile, key: str, entry: Any) -> tuple[int, int]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str) or not is_shape(entry.get("shape")):
        raise damaged(file, f"{key} has no valid dtype and shape")
    if entry["dtype"] not in BY_CODE:
        raise WeightloomError(
            f"{file.path}: {key} has the unknown dtype {entry['dtype'][:40]!r}. Known are {', '.join(BY_CODE)}. "
            "Use another release of the model."
        )
    offsets = entry.get("data_offsets")
    if not isinstance(offsets, list) or len(offsets) != 2 or not all(map(is_count, offsets)):
        raise damaged(file, f"{key} has no valid offsets")
    begin, stop = offsets
    if 8 * (stop - begin) != math.prod(entry["shape"]) * BY_CODE[entry["dtype"]].bits:
        raise damaged(file, f"{key} has {stop - begin:,} bytes, which does not fit {entry['dtype']} {entry['shape']}")
    return begin, stop


def _place(tensors: Mapping[str, PlainTensor], metadata: Metadata) -> Placement:
    """Lay out a file, widest dtype first. Within a dtype the order is kept, so reads and writes run front to back."""
    if _METADATA in tensors:
        raise WeightloomError(f"A safetensors file cannot hold a tensor called {_METADATA}. Rename it, or drop it.")
    header: dict[str, Any] = {_METADATA: dict(sorted(metadata.items()))} if metadata else {}
    begins, end = {}, 0
    for key, tensor in sorted(tensors.items(), key=lambda item: _RANK[item[1].dtype]):
        begins[key], end = end, end + tensor.nbytes
        header[key] = {"dtype": tensor.dtype.code, "shape": tensor.shape, "data_offsets": (begins[key], end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode(errors="replace")
    text += b" " * (-len(text) % 8)
    limits.enforce(len(text), limits.HEADER_BYTES, "bytes of header", "The file to be saved")
    head = len(text).to_bytes(8, "little") + text
    offsets = {key: len(head) + begin for key, begin in begins.items()}
    return Placement(len(head) + end, offsets, {key: it.stored for key, it in tensors.items()}, lambda _: [(0, head)])


def _second_opinion(path: Path, contents: Contents[PlainTensor]) -> None:
    import safetensors

    if any(tensor.dtype.is_rare for tensor in contents.tensors.values()):
        return
    try:
        try:
            handle = safetensors.safe_open(path, "numpy", backend="pread")
        except TypeError:  # before 0.8 it can only map
            handle = safetensors.safe_open(path, "numpy")
    except (OSError, MemoryError):  # too large to map; our own reader has accepted it
        return
    except safetensors.SafetensorError as error:
        raise WeightloomError(f"The safetensors library refuses the file just written ({error}).") from None
    with handle:
        if set(handle.keys()) != set(contents.tensors):
            raise WeightloomError("The safetensors library finds other keys in the file just written.")


CONTAINER: Container[PlainTensor] = Container(
    name="safetensors",
    extensions=(".safetensors", ".sft"),
    recognises=_recognises,
    read=_read,
    join=join_layers,
    spell=spell_out,
    place=_place,
    shard_name=lambda stem: ("model" if stem == "pytorch_model" else stem, ".safetensors"),  # as transformers has it
    holds=has_separate_scales,
    loader=STOCK,
    second_opinion=_second_opinion,
)
