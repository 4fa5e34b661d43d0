from collections.abc import Callable
from dataclasses import dataclass

from ..model.tensor import LazyTensor, QuantizedTensor
from ..steps.snapping import Rounding


@dataclass(frozen=True)
class Format:
    """A way to store a linear layer that stock ComfyUI loads."""

    name: str
    encode: Callable[[LazyTensor, Rounding], QuantizedTensor]
    multiples: tuple[int, int] = (1, 1)  # that the rows and columns must be: a file could not tell padding from weights
    needs: str = "a ComfyUI as new as 0.33; 0.3.64 cannot load it"

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and all(size and size % it == 0 for size, it in zip(shape, self.multiples, strict=True))
