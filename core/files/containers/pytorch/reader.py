import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ....basics import limits
from ....basics.errors import WeightloomError
from ....basics.report import Report
from ....basics.source_file import SourceFile
from ....engine import Step
from ....model.dtypes import DTYPES, DType
from ....model.tensor import PlainTensor
from ....steps.sources import FileRange, Strided
from ..container import Contents, check_keys, damaged, is_count, is_shape
from .inert_pickle import BadPickle, Call, Global
from .storages import Storage, describe, read_legacy, read_zip
from .unwrap import find_tensors

ZIP_MAGIC = b"PK\3\4"
_DTYPES = {f"torch.{dtype.torch_name}": dtype for dtype in DTYPES if dtype.bits >= 8}


def read(file: SourceFile) -> Contents[PlainTensor]:
    report = Report()
    try:
        root, storages = read_zip(file) if file.read(0, 4) == ZIP_MAGIC else read_legacy(file)
        calls = find_tensors(root, file.path, report)
        check_keys(list(calls), file.path)
        located = {key: _tensor(file, key, call, storages) for key, call in calls.items()}
    except BadPickle as error:
        raise damaged(file, f"its pickle is cut off or unreadable ({error})") from None
    tensors = {key: located[key][1] for key in sorted(located, key=lambda key: located[key][0])}
    total = sum(tensor.nbytes for tensor in tensors.values())
    limits.enforce(total, limits.unpacked_bytes(file.size), "bytes once unpacked", file.path)
    return Contents(tensors, "pytorch", report=report)


def _tensor(file: SourceFile, key: str, call: Call, storages: Mapping[str, Storage]) -> tuple[int, PlainTensor]:
    """The offset in the file and the lazy tensor for one of torch's rebuild calls."""
    reference, first, shape, stride, own_dtype = _arguments(file, key, call)
    name, storage_dtype, _ = describe(reference)
    dtype = own_dtype or storage_dtype
    if not (is_count(first) and is_shape(shape) and isinstance(stride, list) and len(stride) == len(shape)):
        raise BadPickle(f"{key} has no valid shape")
    if not all(map(is_count, stride)) or name not in storages:
        raise BadPickle(f"{key} has no valid storage")

    storage = storages[name]
    numel, width = math.prod(shape), dtype.bits // 8
    extent = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True)) if numel else 0
    if numel and (first + extent) * width > storage.nbytes:
        raise BadPickle(f"{key} reaches beyond its storage")
    origin = f"{key} in {file.path.name}"
    offset = storage.offset + first * width
    data: Step
    if not numel or (storage.unpacked is None and _is_contiguous(shape, stride)):
        data = FileRange(file, offset, numel, dtype.carrier, origin)
    elif storage.unpacked is None:
        raw = FileRange(file, offset, extent * width, torch.uint8, origin)
        data = Strided(raw, dtype.carrier, shape, stride, 0, origin)
    else:
        data = Strided(storage.unpacked, dtype.carrier, shape, stride, first, origin)
    return offset, PlainTensor(tuple(shape), dtype, data)


def _arguments(file: SourceFile, key: str, call: Call) -> tuple[Any, Any, Any, Any, DType | None]:
    """A rebuild call's storage, offset, shape, stride and dtype. More arguments mark a negated or conjugated view."""
    match call.name.removeprefix("torch._utils._rebuild_"), call.arguments:
        case ("tensor", [storage, first, shape, stride]) | ("tensor_v2", [storage, first, shape, stride, _, _]):
            return storage, first, shape, stride, None
        case "tensor_v3", [storage, first, shape, stride, _, _, Global(dtype)] if dtype in _DTYPES:
            return storage, first, shape, stride, _DTYPES[dtype]
    raise WeightloomError(
        f"{file.path}: {key} is no ordinary tensor (it is made by {call.name[:80]}), so it cannot be read "
        "without running code. Save the model with plain, dense tensors."
    )


def _is_contiguous(shape: Sequence[int], stride: Sequence[int]) -> bool:
    return all(size == 1 or stride[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))
