"""What a layer may become under a budget, and what each choice takes in the file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..basics.errors import WeightloomError
from ..basics.wording import require_choice
from ..model import rows
from ..model.dtypes import BF16
from ..model.state_dict import StateDict
from ..model.tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor
from ..ops.cast import rounded
from ..ops.file_size import file_bytes
from ..ops.quantize import is_allowed, is_foreign
from ..ops.quantize_to_blocks import type_for
from ..quant import CODECS, FORMATS, Mix
from ..quant.gguf.blocks import encode
from ..quant.gguf.types import BLOCK_TYPES
from ..steps.neighbours import Rounding

BUDGET_FORMATS = (*CODECS, *BLOCK_TYPES)
_SAMPLE_VALUES, _SAMPLE_STRIPS = 2**19, 16


@dataclass
class Option:
    tensor: LazyTensor
    nbytes: int
    sample: LazyTensor  # what is measured: the tensor, or some of its rows
    loss: float = 0.0


class Menu:
    """The formats to choose from. They are all for safetensors, or all for GGUF."""

    def __init__(self, state_dict: StateDict, formats: Sequence[str]) -> None:
        self._state_dict = state_dict
        self._names = [it.base if isinstance(it := FORMATS.get(name), Mix) else name for name in formats or [""]]
        for name in self._names:
            require_choice("format", name, BUDGET_FORMATS)
        self.is_for_gguf = self._names[0] in BLOCK_TYPES
        if other := next((name for name in self._names if (name in BLOCK_TYPES) != self.is_for_gguf), None):
            raise WeightloomError(f"No file can hold both {self._names[0]} and {other}. Take one out of `formats`.")

    def file_bytes(self, key: str, tensor: LazyTensor) -> int:
        return file_bytes(self._state_dict, key, tensor, self.is_for_gguf)

    def options(self, key: str, rounding: Rounding, energy: torch.Tensor | None) -> list[Option]:
        """Smallest first. The last is the layer as it is, or as near to that as ComfyUI can load."""
        tensor = self._loadable(self._state_dict.tensors[key], rounding)
        is_by_row = energy is not None and len(energy) > 1
        sample = _some_rows(tensor) if self.is_for_gguf and not is_by_row else tensor
        versions = self._versions(key, tensor, rounding, energy)
        samples = versions if sample is tensor else self._versions(key, sample, rounding, energy)
        options = [Option(it, self.file_bytes(key, it), part) for it, part in zip(versions, samples, strict=True)]
        current = Option(tensor, self.file_bytes(key, tensor), sample)
        if isinstance(tensor, PlainTensor) and tensor.has_grown:  # then bf16 is a choice, not for Save to warn of
            current = options[-1]
        return [*sorted((it for it in options if it.nbytes < current.nbytes), key=lambda it: it.nbytes), current]

    def _loadable(self, tensor: LazyTensor, rounding: Rounding) -> LazyTensor:
        if isinstance(tensor, QuantizedTensor) and isinstance(tensor, BlockTensor) != self.is_for_gguf:
            return rounded(tensor, BF16, rounding)
        if is_foreign(tensor):
            own = CODECS.get(tensor.encoding)
            return own.quantize(tensor, rounding) if own else rounded(tensor, BF16, rounding)
        return tensor

    def _versions(
        self, key: str, tensor: LazyTensor, rounding: Rounding, energy: torch.Tensor | None
    ) -> list[LazyTensor]:
        """In each format that fits, and last in bf16."""
        smaller: list[LazyTensor]
        if self.is_for_gguf:
            kinds = dict.fromkeys(type_for(self._state_dict, key, name) for name in self._names)
            smaller = [encode(kind, tensor, rounding, energy) for kind in kinds if kind]
        else:
            codecs = [CODECS[name] for name in self._names if is_allowed(CODECS[name], self._state_dict, key)]
            smaller = [codec.quantize(tensor, rounding) for codec in codecs if codec.fits(tensor.shape)]
        return [*smaller, rounded(tensor, BF16, rounding)]


def _some_rows(tensor: LazyTensor) -> LazyTensor:
    """Evenly spaced strips. A block's error depends on that block alone, and searching all of them is slow."""
    width = tensor.numel // tensor.rows
    least = 256 // math.gcd(width, 256)  # rows that make whole blocks
    height = least * max(1, _SAMPLE_VALUES // (_SAMPLE_STRIPS * width * least))
    stride = tensor.rows // _SAMPLE_STRIPS // least * least
    if stride < 2 * height:
        return tensor
    strips = [rows.part(tensor, range(n * stride, n * stride + height)) for n in range(_SAMPLE_STRIPS)]
    return rows.joined(strips, tensor.values.origin)
