from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..engine import Step
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.neighbours import Rounding
from .names import CODES, INPUT_SCALE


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
        """The tag's. Some tools nest them under `params`."""
        nested = (self.tag or {}).get("params")
        return {**(nested if isinstance(nested, dict) else {}), **(self.tag or {})}

    def has_sizes(self, sizes: Mapping[str, tuple[int, int]]) -> bool:
        """`sizes` gives the bits and the number of elements of the codes and of each part."""
        members = {CODES: self.codes, **self.parts}
        return sizes == {name: (it.dtype.bits, it.numel) for name, it in members.items() if name != INPUT_SCALE}

    def read_as(
        self, name: str, shape: tuple[int, ...], decode: Callable[[QuantizedTensor], Step] | None
    ) -> QuantizedTensor:
        return QuantizedTensor(shape, name, self.codes, self.parts, self.tag, decode)


@dataclass(frozen=True)
class Codec:
    """A quantized format, both ways. The tensors that it gives carry the function that decodes them."""

    name: str
    encode: Callable[[LazyTensor, Rounding], QuantizedTensor]
    recognise: Callable[[StoredLayer], LazyTensor | None]  # None for a layer in any other format
    multiples: tuple[int, int] = (1, 1)  # that the rows and columns must be; nothing is padded
    packs: bool = False  # its codes are fewer than its values, so a file shows another width
    is_legacy: bool = False  # the legacy layout holds it, so the oldest ComfyUI loads it

    def quantize(self, tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
        layer = self.encode(tensor, rounding)
        if any(part.stored.nbytes != part.nbytes for part in (layer.codes, *layer.parts.values())):
            raise ValueError(f"{self.name} gives a part whose shape is not that of its data")
        return replace(layer, is_ours=True, rounded_from=tensor.exact)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and all(size and size % it == 0 for size, it in zip(shape, self.multiples, strict=True))
