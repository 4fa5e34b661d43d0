"""Formats whose codes only comfy-kitchen knows how to make and read. ComfyUI ships it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...dtypes import E4M3, FP32, INT8, UINT8, DType
from ...engine import Step
from ...errors import WeightloomError
from ...steps.functions import Whole
from ...steps.pieces import Reinterpreted, part_of
from ...steps.rounding import Round
from ...tensor import LazyTensor, PlainTensor, QuantizedTensor
from .format import Format
from .names import INPUT_SCALE, SCALE

_CODES, _SECOND_SCALE, _GROUP = "weight", "weight_scale_2", 256
_TEMPORARIES = 8  # of the weight's size, in its plain-torch backend


@dataclass(frozen=True)
class _Part:
    dtype: DType
    shape: tuple[int, ...]
    argument: str = ""  # its name among the layout's parameters
    viewed_as: str = ""  # the torch dtype that the layout wants, if files hold another


@dataclass(frozen=True)
class Kitchen:
    name: str
    layout: str
    multiples: tuple[int, int]  # we write no padding: a file could not tell it from weights
    parts: Callable[[int, int], dict[str, _Part]]
    tag: Mapping[str, Any]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def format(self) -> Format:
        return Format(self.name, self.encode, self.multiples)

    def encode(self, tensor: LazyTensor, label: str) -> QuantizedTensor:
        layout, parts = self._layout(), self.parts(*tensor.shape)

        def packed(flat: torch.Tensor) -> torch.Tensor:
            # nvfp4 would divide a layer of zeros by its own largest value.
            options = {**self.options, **({"scale": 1.0} if _SECOND_SCALE in parts and not flat.any() else {})}
            codes, parameters = layout.quantize(flat.view(tensor.shape), per_channel=True, **options)
            pieces = (getattr(parameters, part.argument) if part.argument else codes for part in parts.values())
            return torch.cat([piece.contiguous().view(-1).view(torch.uint8) for piece in pieces])

        sizes = [part.dtype.nbytes(math.prod(part.shape)) for part in parts.values()]
        finite = Round(tensor.values, torch.float32, label)  # it would turn inf into ordinary codes
        together = Whole(packed, [finite], sum(sizes), label, _TEMPORARIES, dtype=torch.uint8)
        made = {}
        for index, (name, part) in enumerate(parts.items()):
            data = Reinterpreted(part_of(together, sum(sizes[:index]), sum(sizes[: index + 1])), part.dtype.carrier)
            made[name] = PlainTensor(part.shape, part.dtype, data)
        return QuantizedTensor(tensor.shape, self.name, made.pop(_CODES), made, self.tag, self.decode)

    def decode(self, tensor: QuantizedTensor) -> Step:
        layout, parts = self._layout(), self.parts(*tensor.shape)

        def unpacked(*flats: torch.Tensor) -> torch.Tensor:
            given = {
                part.argument: flat.view(getattr(torch, part.viewed_as or part.dtype.torch_name)).view(part.shape)
                for part, flat in zip(parts.values(), flats, strict=True)
            }
            codes = given.pop("")
            parameters = layout.Params(**given, **self.options, orig_dtype=torch.float32, orig_shape=tensor.shape)
            values: torch.Tensor = layout.dequantize(codes, parameters)
            return values

        steps = [tensor.parts.get(name, tensor.codes).data for name in parts]
        return Whole(unpacked, steps, tensor.numel, tensor.codes.data.origin, _TEMPORARIES)

    def can_read(self, shape: tuple[int, ...], codes: PlainTensor, parts: Mapping[str, PlainTensor]) -> bool:
        if not self.format.fits(shape):
            return False
        found = {name: part for name, part in {_CODES: codes, **parts}.items() if name != INPUT_SCALE}
        wanted = {name: (it.dtype.bits, math.prod(it.shape)) for name, it in self.parts(*shape).items()}
        return {name: (part.dtype.bits, part.numel) for name, part in found.items()} == wanted

    def _layout(self) -> Any:
        try:
            import comfy_kitchen.tensor

            return getattr(comfy_kitchen.tensor, self.layout)
        except (ImportError, AttributeError):
            raise WeightloomError(
                f"{self.name} needs the package comfy-kitchen, which ComfyUI 0.33 ships. Update ComfyUI, run "
                "`pip install comfy-kitchen`, or choose int8_per_row or an fp8 format."
            ) from None


def _tiled(rows: int, columns: int) -> tuple[int, int]:
    """Block scales are padded to tiles of 128 by 4."""
    return rows + -rows % 128, columns + -columns % 4


KITCHEN = (
    Kitchen(
        "int8_rotated",
        "TensorWiseINT8Layout",
        (1, _GROUP),
        lambda rows, columns: {SCALE: _Part(FP32, (rows, 1), "scale"), _CODES: _Part(INT8, (rows, columns))},
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": _GROUP},
        {"convrot": True, "convrot_groupsize": _GROUP},
    ),
    Kitchen(
        "mxfp8",
        "TensorCoreMXFP8Layout",
        (32, 32),
        lambda rows, columns: {
            # As bytes, because the host's reader for dynamic VRAM does not know e8m0.
            SCALE: _Part(UINT8, _tiled(rows, columns // 32), "scale", "float8_e8m0fnu"),
            _CODES: _Part(E4M3, (rows, columns)),
        },
        {"format": "mxfp8"},
    ),
    Kitchen(
        "nvfp4",
        "TensorCoreNVFP4Layout",
        (16, 16),
        lambda rows, columns: {
            _SECOND_SCALE: _Part(FP32, (), "scale"),
            SCALE: _Part(E4M3, _tiled(rows, columns // 16), "block_scale"),
            _CODES: _Part(UINT8, (rows, columns // 2)),
        },
        {"format": "nvfp4"},
    ),
)
