"""A tensor is a logical shape, an encoding, and the steps that would produce it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from .dtypes import BF16, BY_TORCH, DType
from .engine import Step
from .errors import WeightloomError
from .steps.rounding import Round, widened
from .steps.sources import InMemory


@dataclass(frozen=True, eq=False, repr=False)
class LazyTensor(ABC):
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    @abstractmethod
    def encoding(self) -> str:
        """The name of its dtype or quantized format."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Its size in a file."""

    @property
    @abstractmethod
    def values(self) -> Step:
        """Its real values in fp32. Always the same step, so that all its users share one computation."""

    @property
    @abstractmethod
    def data_steps(self) -> dict[str, Step]:
        """The steps behind it, by part. The main one has no name."""

    @abstractmethod
    def with_values(self, values: Step) -> "PlainTensor":
        """A result computed from this tensor. It stays fp32 until something stores it."""

    @abstractmethod
    def map_data(self, change: Callable[[Step], Step]) -> "LazyTensor":
        """The same tensor, with the data of each of its parts drawn from another step."""

    def __repr__(self) -> str:
        return f"<{self.encoding} {list(self.shape)}>"


@dataclass(frozen=True, eq=False, repr=False)
class PlainTensor(LazyTensor):
    dtype: DType
    data: Step
    is_rounded: bool = True  # if not, `data` is an fp32 result that has yet to be rounded to `dtype`
    has_grown: bool = False  # computed from an input of 8 bits or fewer

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: str) -> "PlainTensor":
        if tensor.dtype not in BY_TORCH:
            raise WeightloomError(f"{origin} is {tensor.dtype}, which checkpoints cannot hold. Convert it first.")
        flat = tensor.detach().cpu().contiguous().view(-1)
        return cls(tuple(tensor.shape), BY_TORCH[tensor.dtype], InMemory(flat, origin))

    @property
    def encoding(self) -> str:
        return self.dtype.name

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.numel)

    @cached_property
    def values(self) -> Step:
        if not self.dtype.is_real:
            raise _no_arithmetic(self.data.origin, self.encoding)
        return widened(self.data)

    @property
    def data_steps(self) -> dict[str, Step]:
        return {"": self.data}

    @cached_property
    def stored(self) -> Step:
        """Its bits as a file holds them."""
        return self.data if self.is_rounded else Round(self.data, self.dtype.carrier, self.data.origin)

    def with_values(self, values: Step) -> "PlainTensor":
        narrow = self.dtype.bits <= 8
        dtype = BF16 if narrow else self.dtype
        return PlainTensor(self.shape, dtype, values, is_rounded=False, has_grown=narrow or self.has_grown)

    def map_data(self, change: Callable[[Step], Step]) -> "PlainTensor":
        return replace(self, data=change(self.data))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor(LazyTensor):
    """A layer's codes with all that belongs to them. No operation sees a part on its own."""

    format: str
    codes: PlainTensor
    parts: Mapping[str, PlainTensor] = field(default_factory=dict)  # by what follows the layer's name in a file
    tag: Mapping[str, Any] | None = None  # ComfyUI's description; None for a layer in another tool's spelling
    decode: "Callable[[QuantizedTensor], Step] | None" = None  # None if we cannot read its values

    @property
    def encoding(self) -> str:
        return self.format

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + sum(part.nbytes for part in self.parts.values())

    @cached_property
    def values(self) -> Step:
        if self.decode is None:
            raise _no_arithmetic(self.codes.data.origin, self.format)
        return self.decode(self)

    @property
    def data_steps(self) -> dict[str, Step]:
        return {"": self.codes.data} | {name: part.data for name, part in self.parts.items()}

    def with_values(self, values: Step) -> PlainTensor:
        return PlainTensor(self.shape, BF16, values, is_rounded=False, has_grown=True)

    def map_data(self, change: Callable[[Step], Step]) -> "QuantizedTensor":
        parts = {name: part.map_data(change) for name, part in self.parts.items()}
        return replace(self, codes=self.codes.map_data(change), parts=parts)


def _no_arithmetic(origin: str, encoding: str) -> WeightloomError:
    return WeightloomError(
        f"{origin} is stored as {encoding}, which Weightloom can copy, rename and prune but not compute with. "
        "Start from the unquantized model, or leave the tensor out with `!` in `keys`."
    )
