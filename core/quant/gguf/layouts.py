"""Where each bit of a GGUF block lies. One table serves for reading and for writing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
# What a block holds, with a row for each block: `d` and `m` are fp16, `q` has the codes, and `s` has each group's
# multiple of `d`, followed by each one's multiple of `m`. Both are unsigned.
Fields = dict[str, NDArray[Any]]


class Field(Protocol):
    @property
    def nbytes(self) -> int: ...

    def read(self, data: Bytes, fields: Fields) -> None: ...

    def written(self, fields: Fields) -> Bytes: ...


@dataclass(frozen=True)
class Half:
    name: str
    nbytes: int = 2

    def read(self, data: Bytes, fields: Fields) -> None:
        fields[self.name] = data.copy().view(np.float16)

    def written(self, fields: Fields) -> Bytes:
        return fields[self.name].astype(np.float16).view(np.uint8)


@dataclass(frozen=True)
class Signed:
    """Whole bytes, which count from -128."""

    name: str
    nbytes: int

    def read(self, data: Bytes, fields: Fields) -> None:
        fields[self.name] = data ^ np.uint8(128)

    def written(self, fields: Fields) -> Bytes:
        return fields[self.name] ^ np.uint8(128)


@dataclass(frozen=True)
class Bits:
    """`bits` bits of each number, from bit `shift` up. Each `run` bytes hold consecutive runs, the first lowest."""

    name: str
    nbytes: int
    bits: int
    run: int
    shift: int = 0

    def read(self, data: Bytes, fields: Fields) -> None:
        runs, mask = data.reshape(-1, self.run), np.uint8(2**self.bits - 1)
        pieces = [(runs >> np.uint8(low)) & mask for low in range(0, 8, self.bits)]
        numbers = np.stack(pieces, 1).reshape(len(data), -1) * np.uint8(1 << self.shift)
        fields[self.name] = fields[self.name] | numbers if self.name in fields else numbers

    def written(self, fields: Fields) -> Bytes:
        numbers = (fields[self.name] >> np.uint8(self.shift)) & np.uint8(2**self.bits - 1)
        runs = numbers.reshape(-1, 8 // self.bits, self.run)
        packed = runs[:, 0].copy()
        for index in range(1, 8 // self.bits):
            packed |= runs[:, index] * np.uint8(1 << index * self.bits)
        return packed.reshape(len(numbers), -1)


@dataclass(frozen=True)
class SixBitScales:
    """Groups 0 to 3 have a byte for each number, under the top two bits of groups 4 to 7. The rest of those follows."""

    nbytes: int = 12

    def read(self, data: Bytes, fields: Fields) -> None:
        first = data[:, :8].reshape(-1, 2, 4)
        low = np.stack([data[:, 8:] & 15, data[:, 8:] >> 4], 1)
        fields["s"] = np.concatenate([first & 63, low | (first >> 6 << 4)], 2).reshape(-1, 16)

    def written(self, fields: Fields) -> Bytes:
        numbers = fields["s"].reshape(-1, 2, 8)
        first, last = numbers[..., :4], numbers[..., 4:]
        low = (last[:, 0] & 15) | (last[:, 1] << 4)
        return np.concatenate([(first | (last >> 4 << 6)).reshape(-1, 8), low], 1)


def unpack(layout: Sequence[Field], blocks: Bytes) -> Fields:
    fields: Fields = {}
    start = 0
    for field in layout:
        field.read(blocks[:, start : start + field.nbytes], fields)
        start += field.nbytes
    return fields


def pack(layout: Sequence[Field], fields: Fields) -> Bytes:
    return np.concatenate([field.written(fields) for field in layout], 1)
