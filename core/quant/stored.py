import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..engine import Step, read_whole
from ..engine.bits import as_bytes
from ..model.dtypes import UINT8
from ..model.tensor import PlainTensor, QuantizedTensor
from .names import CODES, INPUT_SCALE, TAG

MOST_TAG_BYTES = 10_000


@dataclass(frozen=True)
class StoredLayer:
    """A quantized layer as it was found in a file, before anyone knows its format."""

    codes: PlainTensor
    parts: Mapping[str, PlainTensor]  # by what follows the layer's name
    tag: Mapping[str, Any] | None = None
    codes_name: str = CODES
    settings: Any = None  # `quantization_config` of the model's config.json
    allows_fp8_products: bool = False  # in the legacy layout, a marker says so for the whole model

    @property
    def fields(self) -> Mapping[str, Any]:
        return fields_of(self.tag)

    def has_only(self, *parts: str) -> bool:
        return self.parts.keys() - {INPUT_SCALE} == set(parts)

    def has_sizes(self, sizes: Mapping[str, tuple[int, int]]) -> bool:
        """True if the layer has just these members. `sizes` gives the bits and the number of elements of each."""
        members = {CODES: self.codes, **self.parts}
        return sizes == {name: (it.dtype.bits, it.numel) for name, it in members.items() if name != INPUT_SCALE}

    def read_as(
        self, name: str, shape: tuple[int, ...], decode: Callable[[QuantizedTensor], Step] | None
    ) -> QuantizedTensor:
        return QuantizedTensor(shape, name, self.codes, self.parts, self.tag, decode)


def fields_of(tag: Mapping[str, Any] | None) -> Mapping[str, Any]:
    """The fields of a tag. Some tools nest them under `params`."""
    nested = (tag or {}).get("params")
    return {**(nested if isinstance(nested, dict) else {}), **(tag or {})}


def with_foreign_tag(parts: Mapping[str, PlainTensor], tag: Mapping[str, Any] | None) -> dict[str, PlainTensor]:
    """Keep a tag that stock ComfyUI refuses as one more part. The layer is then foreign, and is still saved with it."""
    return {**parts, TAG: PlainTensor.of_bytes(json.dumps(tag).encode(), TAG)}


def bytes_of(part: PlainTensor) -> bytes:
    """Read a few bytes that describe a layer. Empty if the part is anything else."""
    if part.dtype is not UINT8 or not 0 < part.numel <= MOST_TAG_BYTES:
        return b""
    (data,) = read_whole({part.data.origin: part.data}).values()
    return bytes(as_bytes(data))
