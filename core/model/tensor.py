"""A tensor is a logical shape, an encoding, and the steps that would produce it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from ..basics.errors import WeightloomError
from ..basics.wording import shape_text
from ..engine import Step
from ..steps.casts import widened
from ..steps.pieces import Viewed
from ..steps.rounding import Rounding, rounded_to
from ..steps.sources import InMemory
from .dtypes import BF16, BY_TORCH, DType


@dataclass(frozen=True, eq=False, repr=False)
class LazyTensor(ABC):
    shape: tuple[int, ...]
    rounded_from: "LazyTensor | None" = field(default=None, kw_only=True)  # before this graph cast or quantized it

    @property
    def exact(self) -> "LazyTensor":
        return self.rounded_from or self

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def shape_text(self) -> str:
        return shape_text(self.shape)

    def require_shape(self) -> None:
        """Raise if `shape` may not be that of its values, before anything is concluded from a difference."""
        return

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

    @property
    def narrow_source(self) -> "LazyTensor | None":
        """The tensor of 8 bits or fewer that this one is, or was made from."""
        return self

    @property
    def is_narrow(self) -> bool:
        """True for a weight of 8 bits or fewer."""
        return self.narrow_source is self and self.encoding not in ("uint8", "bool")

    @property
    def is_foreign(self) -> bool:
        """True if it is quantized in another tool's spelling, which ComfyUI does not read."""
        return False

    @property
    def unedited(self) -> Step | None:
        """The values of `narrow_source`, if arithmetic has changed them since: rounding must not take that back."""
        return None

    @abstractmethod
    def with_values(self, values: Step, nearest: "LazyTensor | None" = None) -> "PlainTensor":
        """Wrap new values for this tensor, in fp32 until stored. They count as an edit of `nearest`, or of this."""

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
    has_grown: bool = False  # it replaces a tensor of 8 bits or fewer, and so is larger
    made_from: LazyTensor | None = None  # see `narrow_source`
    is_edited: bool = False  # by arithmetic, since `made_from`

    @classmethod
    def of(cls, tensor: torch.Tensor, origin: str) -> "PlainTensor":
        if tensor.dtype not in BY_TORCH:
            raise WeightloomError(f"{origin} is {tensor.dtype}, which checkpoints cannot hold. Convert it first.")
        flat = tensor.detach().cpu().contiguous().view(-1)
        return cls(tuple(tensor.shape), BY_TORCH[tensor.dtype], InMemory(flat, origin))

    @classmethod
    def of_bytes(cls, data: bytes, origin: str) -> "PlainTensor":
        return cls.of(torch.frombuffer(bytearray(data), dtype=torch.uint8), origin)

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
        source = self.made_from.data_steps if self.made_from else {}
        return {"": self.data} | {f"source {name}".strip(): step for name, step in source.items()}

    @property
    def narrow_source(self) -> LazyTensor | None:
        return self if self.dtype.bits <= 8 else self.made_from

    @cached_property
    def unedited(self) -> Step | None:
        # Decoded anew: sharing the edit's own step would make the engine hold it in fp32.
        return replace(self.made_from).values if self.made_from and self.is_edited else None

    @cached_property
    def stored(self) -> Step:
        """The step that gives its bits as a file holds them."""
        if self.is_rounded:
            return self.data
        return rounded_to(self.dtype.carrier, self.data, self.unedited, Rounding("auto", "", self.data.origin))

    def viewed_as(self, dtype: DType) -> "PlainTensor":
        """Reinterpret the bits as another dtype of the same width."""
        return PlainTensor(self.shape, dtype, Viewed(self.stored, dtype.carrier))

    def with_values(self, values: Step, nearest: LazyTensor | None = None) -> "PlainTensor":
        narrow = self.dtype.bits <= 8
        return _result(self.shape, BF16 if narrow else self.dtype, values, narrow or self.has_grown, nearest or self)

    def map_data(self, change: Callable[[Step], Step]) -> "PlainTensor":
        return replace(self, data=change(self.data), made_from=self.made_from and self.made_from.map_data(change))


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor(LazyTensor):
    """A layer's codes together with their scales and other parts. No operation sees a part on its own."""

    format: str
    codes: PlainTensor
    parts: Mapping[str, PlainTensor] = field(default_factory=dict)  # by what follows the layer's name in a file
    tag: Mapping[str, Any] | None = None  # ComfyUI's description; None for a layer in another tool's spelling
    decode: "Callable[[QuantizedTensor], Step] | None" = None  # None if we cannot read its values
    is_ours: bool = False  # quantized by this graph, and not in a file before
    was_tagged: bool = False  # in its file, or in that of the layer that it was made to be like
    has_true_shape: bool = True  # if not, `shape` is only that of its codes, which may hold several values each

    @property
    def encoding(self) -> str:
        return self.format

    @property
    def is_foreign(self) -> bool:
        return self.tag is None

    @property
    def shape_text(self) -> str:
        return super().shape_text if self.has_true_shape else f"packed as {super().shape_text}"

    def require_shape(self) -> None:
        if not self.has_true_shape:
            raise _no_arithmetic(self.codes.data.origin, self.format)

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

    def with_values(self, values: Step, nearest: LazyTensor | None = None) -> PlainTensor:
        return _result(self.shape, BF16, values, True, nearest or self)

    def map_data(self, change: Callable[[Step], Step]) -> "QuantizedTensor":
        parts = {name: part.map_data(change) for name, part in self.parts.items()}
        return replace(self, codes=self.codes.map_data(change), parts=parts)


@dataclass(frozen=True, eq=False, repr=False)
class BlockTensor(QuantizedTensor):
    """Runs of values, each packed with its scales into one block of bytes. Only GGUF holds these."""

    block: int = 1  # values in each block
    file_type: int | None = None  # llama.cpp's number for the mix of the file that it was read from

    @property
    def is_foreign(self) -> bool:
        return False

    @property
    def has_whole_rows(self) -> bool:
        """False if blocks run on from one row into the next."""
        return math.prod(self.shape[1:]) % self.block == 0


def nearest_of(first: LazyTensor, others: Iterable[tuple[LazyTensor, float]]) -> LazyTensor:
    """The tensor that a sum of `first` and weighted differences edits. A weight near 1 may cancel `first`."""
    narrow = [(tensor, weight) for tensor, weight in others if tensor.narrow_source and weight > 0.5]
    return first if first.narrow_source or not narrow else max(narrow, key=lambda term: term[1])[0]


def _result(shape: tuple[int, ...], dtype: DType, values: Step, has_grown: bool, edited: LazyTensor) -> PlainTensor:
    source = edited.narrow_source
    if source and source.numel != values.numel:  # a slice or a joining, which changes no value
        source = None
    return PlainTensor(shape, dtype, values, False, has_grown, source, is_edited=True)


def _no_arithmetic(origin: str, encoding: str) -> WeightloomError:
    return WeightloomError(
        f"{origin} is stored as {encoding}, which Weightloom can copy, rename and prune but not compute with. "
        "Start from the unquantized model, or where the node has `keys`, leave the tensor out with `!`."
    )
