"""The weights of a MODEL or CLIP from ComfyUI-GGUF's loaders: bytes, with a `tensor_type` and a `tensor_shape`.

That pack decodes and patches them as they are used, and never changes them.
"""

from collections.abc import Sequence
from typing import Any

import comfy.lora
import torch

from ...core import WeightloomError
from ...core.engine import Workspace
from ...core.files.containers.gguf.types import PACKED_TYPES
from ...core.model.dtypes import BF16
from ...core.model.tensor import LazyTensor, PlainTensor
from ...core.quant.gguf.blocks import block_tensor
from ...core.steps.functions import Whole
from ...core.steps.sources import Source

_BF16 = 30
PLACEHOLDER = ".temp.weight"  # a key that it makes up, to reserve memory


def is_packed(weight: torch.Tensor) -> bool:
    return weight.dtype == torch.uint8 and getattr(weight, "tensor_type", None) is not None


def packed_tensor(weight: Any, patches: list[Any], key: str, origin: str) -> LazyTensor:
    number, shape = int(weight.tensor_type), tuple(weight.tensor_shape)
    tensor: LazyTensor
    if number == _BF16:
        tensor = PlainTensor(shape, BF16, _Bytes(weight, BF16.carrier, origin))
    elif number in PACKED_TYPES:
        name, block, _ = PACKED_TYPES[number]
        tensor = block_tensor(name, block, shape, _Bytes(weight, torch.uint8, origin))
    else:
        raise WeightloomError(f"{origin} is of a GGUF type that is newer than Weightloom. Open its file with Load.")

    def patched(values: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = comfy.lora.calculate_weight(patches, values.view(shape).clone(), key)
        if result.shape != shape:
            raise WeightloomError(f"A patch changes the shape of {origin}. Use Load and Bake LoRA instead.")
        return result

    return tensor.with_values(Whole(patched, [tensor.values], tensor.numel, origin, copies=3)) if patches else tensor


class _Bytes(Source):
    """Reads a packed weight's bytes from wherever they are then: sampling moves them to the GPU and back."""

    def __init__(self, weight: torch.Tensor, dtype: torch.dtype, origin: str) -> None:
        super().__init__(weight.numel() // dtype.itemsize, dtype, origin)
        self._weight = weight

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        flat = self._weight.as_subclass(torch.Tensor).reshape(-1)
        out.view(torch.uint8).copy_(flat[start * self.dtype.itemsize :][: out.nbytes])
