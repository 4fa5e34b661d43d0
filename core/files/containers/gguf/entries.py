"""The entries of a GGUF's header. Text is a `str`. Any other value stays as its bytes, with its type before them."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ....basics import limits
from ....basics.source_file import SourceFile
from ..container import cut_off, damaged

ARCHITECTURE, ALIGNMENT, SHAPE = "general.architecture", "general.alignment", "comfy.gguf.orig_shape."
FILE_TYPE = "general.file_type"
U32, I32, TEXT, LIST = 4, 5, 8, 9
_FORMS = {0: "B", 1: "b", 2: "H", 3: "h", U32: "I", I32: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_READ_AHEAD = 2**18
_LENGTH = struct.Struct("<Q")


class Cursor:
    """Reads a header front to back, and checks every count in it against the size of the file."""

    def __init__(self, file: SourceFile) -> None:
        self.position = 0
        self._file = file
        self._data = bytearray()
        self._items = 0

    def number(self, form: str) -> int:
        start = self._skip(struct.calcsize(form))
        return int(struct.unpack_from(f"<{form}", self._data, start)[0])

    def name(self) -> str:
        size = self.number("Q")
        limits.enforce(size, limits.KEY_LENGTH, "characters in a key", self._file.path)
        try:
            return self._data[self._skip(size) : self.position].decode()
        except UnicodeError:
            raise damaged(self._file, "a name in its header is not text") from None

    def value(self) -> str | bytes:
        start, kind = self.position, self.number("I")
        self._skip_values(kind, 1, 0)
        data = bytes(self._data[start : self.position])
        return data[12:].decode(errors="replace") if kind == TEXT else data

    def _skip_values(self, kind: int, count: int, depth: int) -> None:
        if kind in _FORMS:
            self._skip(count * struct.calcsize(_FORMS[kind]))
        elif kind == TEXT:
            for _ in range(count):
                self._skip(_LENGTH.unpack_from(self._data, self._skip(8))[0])
        elif kind == LIST:
            limits.enforce(depth, limits.NESTING, "levels of nesting", self._file.path)
            for _ in range(count):
                inner, length = self.number("I"), self.number("Q")
                self._items += length + (10 if depth else 0)  # a list in a list is slow to pass
                limits.enforce(self._items, limits.GGUF_ITEMS, "items in its header", self._file.path)
                self._skip_values(inner, length, depth + 1)
        else:
            raise damaged(self._file, f"its header has a value of the unknown type {kind}")

    def _skip(self, size: int) -> int:
        """Advance by `size` bytes, reading more of the file as needed, and return the old position."""
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            limits.enforce(self.position, limits.HEADER_BYTES, "bytes of header", self._file.path)
            if self.position > self._file.size:
                raise cut_off(self._file, self.position)
            self._data += self._file.read(len(self._data), size + max(_READ_AHEAD, len(self._data)))
        return start


def value_of(entries: Mapping[str, str | bytes], name: str) -> Any:
    """Decode an entry into a text, a number or a list of either. None if it is absent or a list of lists."""
    data = entries.get(name)
    if not isinstance(data, bytes):
        return data
    kind = int.from_bytes(data[:4], "little")
    if kind != LIST:
        return data[12:].decode() if kind == TEXT else struct.unpack_from(f"<{_FORMS[kind]}", data, 4)[0]
    inner, count = struct.unpack_from("<IQ", data, 4)
    if inner in _FORMS:
        return np.frombuffer(data, f"<{_FORMS[inner]}", count, 16).tolist()
    return list(_texts(data, 16, count)) if inner == TEXT else None


def _texts(data: bytes, start: int, count: int) -> Iterator[str]:
    for _ in range(count):
        stop = start + 8 + _LENGTH.unpack_from(data, start)[0]
        yield data[start + 8 : stop].decode(errors="replace")
        start = stop


def text(value: str) -> bytes:
    data = value.encode(errors="replace")
    return _LENGTH.pack(len(data)) + data


def typed(value: str | bytes | int | Sequence[int]) -> bytes:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return struct.pack("<I", TEXT) + text(value)
    if isinstance(value, int):
        return struct.pack("<II", U32, value)
    return struct.pack(f"<IIQ{len(value)}i", LIST, I32, len(value), *value)
