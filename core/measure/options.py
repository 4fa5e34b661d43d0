"""What a layer may become under a budget, and what each choice takes in the file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..basics.errors import WeightloomError
from ..basics.wording import require_choice
from ..files.containers import container_holding
from ..model import rows
from ..model.dtypes import BF16
from ..model.sketch import Sketch
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..ops.cast import rounded
from ..ops.file_size import file_bytes
from ..ops.quantizing.layers import hides_the_family
from ..ops.quantizing.matmul import Matmul
from ..quant import FORMAT_CHOICES, FORMATS, format_name
from ..steps.rounding import Rounding

_SAMPLE_VALUES, _SAMPLE_STRIPS = 2**19, 16


@dataclass
class Option:
    tensor: LazyTensor
    nbytes: int
    sample: LazyTensor  # what is measured: the tensor, or some of its rows
    loss: float = 0.0


class Menu:
    """The formats to choose from, which one container must hold."""

    def __init__(self, state_dict: StateDict, names: Sequence[str], matmul: Matmul) -> None:
        names = [format_name(name) for name in names or [""]]
        names = [FORMAT_CHOICES[name].base.name if name in FORMAT_CHOICES else name for name in names]
        for name in names:
            require_choice("format", name, FORMATS)
        self._state_dict, self._matmul = state_dict, matmul
        self.formats = [FORMATS[name] for name in names]
        self.container = container_holding(self.formats[0])
        if other := next((it for it in self.formats if not self.container.holds(it)), None):
            raise WeightloomError(f"No file can hold both {names[0]} and {other.name}. Take one out of `formats`.")

    def file_bytes(self, key: str, tensor: LazyTensor) -> int:
        return file_bytes(self.container, self._state_dict, key, tensor)

    def options(self, key: str, rounding: Rounding, energy: torch.Tensor | None, sketch: Sketch | None) -> list[Option]:
        """What the layer may become, smallest first. The last is the layer itself, in a form that ComfyUI loads."""
        tensor = self._loadable(self._state_dict.tensors[key], rounding)
        if isinstance(tensor, QuantizedTensor):
            tensor = self._matmul.applied(key, tensor)
        is_by_row = energy is not None and len(energy) > 1
        sample = _some_rows(tensor) if all(it.is_sampled for it in self.formats) and not is_by_row else tensor
        versions = self._versions(key, tensor, rounding, energy, sketch)
        samples = versions if sample is tensor else self._versions(key, sample, rounding, energy, sketch)
        options = [Option(it, self.file_bytes(key, it), part) for it, part in zip(versions, samples, strict=True)]
        current = Option(tensor, self.file_bytes(key, tensor), sample)
        if isinstance(tensor, PlainTensor) and tensor.has_grown:  # then bf16 is a choice, not for Save to warn of
            current = options[-1]
        return [*sorted((it for it in options if it.nbytes < current.nbytes), key=lambda it: it.nbytes), current]

    def _loadable(self, tensor: LazyTensor, rounding: Rounding) -> LazyTensor:
        if isinstance(tensor, QuantizedTensor) and not self.container.holds(tensor):
            return rounded(tensor, BF16, rounding)
        if tensor.is_foreign:
            own = FORMATS.get(tensor.encoding)
            return own.quantize(tensor, rounding) if own else rounded(tensor, BF16, rounding)
        return tensor

    def _versions(
        self, key: str, tensor: LazyTensor, rounding: Rounding, energy: torch.Tensor | None, sketch: Sketch | None
    ) -> list[LazyTensor]:
        """The tensor in each format that suits the layer, and last in bf16."""
        suitable = dict.fromkeys(format.for_layer(self._state_dict, key) for format in self.formats)
        formats = [it for it in suitable if it and not hides_the_family(it, self._state_dict, key)]
        layers = [self._matmul.applied(key, format.quantize(tensor, rounding, energy, sketch)) for format in formats]
        return [*layers, rounded(tensor, BF16, rounding)]


def _some_rows(tensor: LazyTensor) -> LazyTensor:
    """Evenly spaced strips of rows. A block's error depends on that block alone, and searching all of them is slow."""
    width = tensor.numel // tensor.rows
    least = 256 // math.gcd(width, 256)  # rows that make whole blocks
    height = least * max(1, _SAMPLE_VALUES // (_SAMPLE_STRIPS * width * least))
    stride = tensor.rows // _SAMPLE_STRIPS // least * least
    if stride < 2 * height:
        return tensor
    strips = [rows.part(tensor, range(n * stride, n * stride + height)) for n in range(_SAMPLE_STRIPS)]
    return rows.joined(strips, tensor.values.origin)
