"""Lays out what `torch.save` would write, so that the tensors can be streamed into their places."""

import math
import pickle
import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ....model.tensor import PlainTensor
from ..container import Metadata, Placement
from .storages import STORAGE_CLASSES, UNTYPED_STORAGE

_CLASS_OF = {dtype: name for name, dtype in STORAGE_CLASSES.items()}
_ALIGNMENT = 64  # lets `torch.load(mmap=True)` use the tensors where they lie
_SEE_ZIP64 = 0xFFFFFFFF
_VERSION, _DATE = 45, 0x21  # zip64; the first day that zip can express


@dataclass(frozen=True)
class _Member:
    name: bytes
    size: int
    start: int

    def header(self, crc: int) -> bytes:
        extra = struct.pack("<HHQQ", 1, 16, self.size, self.size)
        padding = -(self.start + 30 + len(self.name) + len(extra) + 4) % _ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        return b"PK\3\4" + self._fields(crc, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        extra = struct.pack("<HHQQQ", 1, 24, self.size, self.size, self.start)
        rest = struct.pack("<HHHII", 0, 0, 0, 0, _SEE_ZIP64)
        return b"PK\1\2" + struct.pack("<H", _VERSION) + self._fields(crc, extra) + rest + self.name + extra

    def _fields(self, crc: int, extra: bytes) -> bytes:
        sizes = (_SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))
        return struct.pack("<5H3I2H", _VERSION, 0, 0, 0, _DATE, crc, *sizes)


def place(tensors: Mapping[str, PlainTensor], metadata: Metadata) -> Placement:
    records = {"data.pkl": _pickled(tensors), "byteorder": b"little", "version": b"3\n"}
    sizes = {name: len(data) for name, data in records.items()}
    sizes |= {f"data/{index}": tensor.nbytes for index, tensor in enumerate(tensors.values())}
    members, data_starts, end = [], [], 0
    for name, size in sizes.items():
        members.append(_Member(f"archive/{name}".encode(), size, end))
        data_starts.append(end + len(members[-1].header(0)))
        end = data_starts[-1] + size

    def frame(checksums: Mapping[str, int]) -> list[tuple[int, bytes]]:
        crcs = [*map(zlib.crc32, records.values()), *(checksums.get(key, 0) for key in tensors)]
        directory = b"".join(member.directory_entry(crc) for member, crc in zip(members, crcs, strict=True))
        return [
            *((member.start, member.header(crc)) for member, crc in zip(members, crcs, strict=True)),
            *zip(data_starts, records.values(), strict=False),
            (end, directory + _ending(len(members), end, len(directory))),
        ]

    offsets = dict(zip(tensors, data_starts[len(records) :], strict=True))
    _, directory = frame({})[-1]
    return Placement(end + len(directory), offsets, {key: tensor.stored for key, tensor in tensors.items()}, frame)


def _ending(count: int, start: int, size: int) -> bytes:
    return (
        struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _VERSION, _VERSION, 0, 0, count, count, size, start)
        + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    )


def _pickled(tensors: Mapping[str, PlainTensor]) -> bytes:
    items = (_text(key) + _tensor(str(index), tensor) for index, (key, tensor) in enumerate(tensors.items()))
    return b"\x80\2" + pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS + pickle.STOP


def _tensor(storage_name: str, tensor: PlainTensor) -> bytes:
    """Pickle the call that rebuilds a tensor. Newer dtypes have no storage class, and use untyped bytes."""
    storage_class, shape = _CLASS_OF.get(tensor.dtype), tensor.shape
    length = tensor.numel if storage_class else tensor.nbytes
    storage = [_text("storage"), _global(storage_class or UNTYPED_STORAGE), _text(storage_name), _text("cpu")]
    arguments = [
        _tuple([*storage, _integer(length)]) + pickle.BINPERSID,
        _integer(0),
        _tuple(map(_integer, shape)),
        _tuple(_integer(math.prod(shape[axis + 1 :])) for axis in range(len(shape))),
        pickle.NEWFALSE,
        _global("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE,
    ]
    if not storage_class:
        arguments.append(_global(f"torch.{tensor.dtype.torch_name}"))
    return _global(f"torch._utils._rebuild_tensor_v{2 if storage_class else 3}") + _tuple(arguments) + pickle.REDUCE


def _text(value: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()


def _integer(value: int) -> bytes:
    return pickle.LONG1 + struct.pack("<Bq", 8, value)


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
