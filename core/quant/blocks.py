"""The formats of comfy-kitchen, ComfyUI's quantization library, with the same bytes as it makes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache

import torch

from ..engine import Step
from ..model.dtypes import E4M3, FP32, UINT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Whole
from ..steps.grids import E2M1_GRID, Grid
from ..steps.rounding import widened
from ..steps.scales import TensorScale
from ..steps.snapping import Rounding, Snap
from .codec import Format
from .names import INPUT_SCALE, SCALE
from .scaled import aligned, int8_codes, int8_layer, narrowest, peaks, row_scales, scales_of, source_of, times_scales

_CODES, _TENSOR_SCALE = "weight", "weight_scale_2"
_GROUP, _MX_RUN, _NV_RUN = 256, 32, 16
_E4M3_GRID = Grid.of(E4M3.carrier, 448)
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@cache
def _hadamard() -> torch.Tensor:
    four = 1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    return torch.kron(torch.kron(four, four), torch.kron(four, four)) / math.sqrt(_GROUP)


def _rotated(values: Step) -> Step:
    """It spreads outliers over their group, and is its own inverse."""
    return Blockwise(lambda groups: groups @ _hadamard().T, [values], values.numel // _GROUP, _GROUP, values.origin)


def _encode_rotated(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    values, unedited = _rotated(tensor.values), tensor.unedited and _rotated(tensor.unedited)
    old = scales_of(source_of(tensor, rounding), ("int8_rotated",))
    scales = row_scales(values, tensor.shape[0], old, 1e-30, rounding.label)
    layer = int8_layer(tensor.shape, int8_codes(values, unedited, scales, rounding), scales)
    tag = {**(layer.tag or {}), "convrot": True, "convrot_groupsize": _GROUP}
    return replace(layer, format="int8_rotated", tag=tag, decode=_decode_rotated)


def _decode_rotated(tensor: QuantizedTensor) -> Step:
    return _rotated(times_scales(tensor, tile=(1, tensor.shape[1])))


def _padded(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % 128, columns + -columns % 4


def _tiled(scales: Step, rows: int) -> PlainTensor:
    """One-byte scales in the order that cuBLAS reads: tiles of 128 by 4, each with its rows interleaved."""
    shape = _padded(rows, scales.numel // rows)

    def tile(flat: torch.Tensor) -> torch.Tensor:
        padded = torch.zeros(shape, dtype=torch.uint8)
        padded[:rows, : len(flat) // rows] = flat.view(torch.uint8).view(rows, -1)
        return padded.view(-1, 4, 32, shape[1] // 4, 4).permute(0, 3, 2, 1, 4).contiguous().view(scales.dtype)

    step = Whole(tile, [scales], math.prod(shape), scales.origin, dtype=scales.dtype)
    return PlainTensor(shape, UINT8 if scales.dtype == torch.uint8 else E4M3, step)


def _untiled(tensor: QuantizedTensor, run: int) -> Step:
    tiled, (rows, columns) = tensor.parts[SCALE].data, tensor.shape
    shape = _padded(rows, columns // run)

    def untile(flat: torch.Tensor) -> torch.Tensor:
        tiles = flat.view(torch.uint8).view(-1, shape[1] // 4, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(shape)[:rows, : columns // run]

    return Whole(untile, [tiled], tensor.numel // run, tiled.origin, dtype=torch.uint8)


def _times(codes: Step, scales: Step) -> Step:
    return Blockwise(torch.mul, [codes, scales], scales.numel, codes.numel // scales.numel, codes.origin)


def _powers_of_two(exponents: Step) -> Step:
    def power(codes: torch.Tensor) -> torch.Tensor:
        return (codes.int() << 23).view(torch.float32)

    return Blockwise(power, [exponents], exponents.numel, 1, exponents.origin)


def _encode_mxfp8(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    def exponents_for(flat: torch.Tensor) -> torch.Tensor:
        needed = (peaks(flat, _MX_RUN) / _E4M3_GRID.limit).clamp(min=2.0**-127)
        return (needed.log2().ceil() + 127).nan_to_num(0).clamp(0, 254)

    # As bytes, because the host's reader for dynamic VRAM does not know e8m0.
    exponents = Whole(exponents_for, [narrowest(tensor)], tensor.numel // _MX_RUN, rounding.label, dtype=torch.uint8)
    codes = Snap(tensor.values, tensor.unedited, _E4M3_GRID, rounding, _powers_of_two(exponents), E4M3.carrier)
    parts = {SCALE: _tiled(exponents, tensor.shape[0])}
    return QuantizedTensor(
        tensor.shape, "mxfp8", PlainTensor(tensor.shape, E4M3, codes), parts, {"format": "mxfp8"}, _decode_mxfp8
    )


def _decode_mxfp8(tensor: QuantizedTensor) -> Step:
    return _times(widened(tensor.codes.data), _powers_of_two(_untiled(tensor, _MX_RUN)))


def _nvfp4_scales(block_scales: Step, tensor_scale: Step) -> Step:
    def product(blocks: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return blocks.view(E4M3.carrier).float() * scale

    return Whole(product, [block_scales, tensor_scale], block_scales.numel, block_scales.origin)


def _encode_nvfp4(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    (rows, columns), stored, label = tensor.shape, narrowest(tensor), rounding.label
    old_scale = scales_of(source_of(tensor, rounding), ("nvfp4",), (_TENSOR_SCALE,))
    scale: Step = TensorScale(stored, _E4M3_GRID.limit * E2M1_GRID.limit, label)
    if old_scale:  # then each block finds its old scale again, too
        scale = aligned(scale, old_scale, label)

    def scales_for(flat: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        needed = (peaks(flat, _NV_RUN) / E2M1_GRID.limit / scale).clamp(max=_E4M3_GRID.limit)
        if rounding.mode == "stochastic" and not old_scale:  # a scale that is rounded down would cut the peak off
            spacing = torch.from_numpy(_E4M3_GRID.spacing(needed.numpy()))
            return (needed / spacing).ceil() * spacing
        return needed

    def pack(pairs: torch.Tensor) -> torch.Tensor:
        doubled = (2 * pairs.abs()).to(torch.uint8)  # 0, 1, 2, 3, 4, 6, 8 and 12 become 0 to 7
        codes = doubled.clamp(max=4) + (doubled.clamp(4, 10) - 4) // 2 + 8 * pairs.signbit().to(torch.uint8)
        return 16 * codes[:, 0] + codes[:, 1]

    blocks = Whole(scales_for, [stored, scale], tensor.numel // _NV_RUN, label, dtype=E4M3.carrier)
    snapped = Snap(tensor.values, tensor.unedited, E2M1_GRID, rounding, _nvfp4_scales(blocks, scale))
    codes = PlainTensor(
        (rows, columns // 2), UINT8, Blockwise(pack, [snapped], tensor.numel // 2, 1, label, torch.uint8)
    )
    parts = {_TENSOR_SCALE: PlainTensor((), FP32, scale), SCALE: _tiled(blocks, rows)}
    return QuantizedTensor(tensor.shape, "nvfp4", codes, parts, {"format": "nvfp4"}, _decode_nvfp4)


@cache
def _e2m1_pairs() -> torch.Tensor:
    """The two values in each byte."""
    values = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device="cpu")
    return torch.cartesian_prod(*[torch.cat([values, -values])] * 2)


def _decode_nvfp4(tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor) -> torch.Tensor:
        return torch.embedding(_e2m1_pairs(), codes.view(torch.uint8).int())

    codes = tensor.codes.data
    scales = _nvfp4_scales(_untiled(tensor, _NV_RUN), tensor.parts[_TENSOR_SCALE].values)
    return _times(Blockwise(unpack, [codes], codes.numel, 2, codes.origin), scales)


@dataclass(frozen=True)
class BlockFormat:
    format: Format
    decode: Callable[[QuantizedTensor], Step]
    sizes: Callable[[int, int], Mapping[str, tuple[int, int]]]  # the bits and the count of each part's elements

    def can_read(self, shape: tuple[int, ...], codes: PlainTensor, parts: Mapping[str, PlainTensor]) -> bool:
        found = {
            name: (it.dtype.bits, it.numel) for name, it in {_CODES: codes, **parts}.items() if name != INPUT_SCALE
        }
        return self.format.fits(shape) and found == self.sizes(*shape)


BLOCK_FORMATS = (
    BlockFormat(
        Format("int8_rotated", _encode_rotated, (1, _GROUP)),
        _decode_rotated,
        lambda rows, columns: {SCALE: (32, rows), _CODES: (8, rows * columns)},
    ),
    BlockFormat(
        Format("mxfp8", _encode_mxfp8, (32, 32)),
        _decode_mxfp8,
        lambda rows, columns: {SCALE: (8, math.prod(_padded(rows, columns // _MX_RUN))), _CODES: (8, rows * columns)},
    ),
    BlockFormat(
        Format("nvfp4", _encode_nvfp4, (16, 16)),
        _decode_nvfp4,
        lambda rows, columns: {
            _TENSOR_SCALE: (32, 1),
            SCALE: (8, math.prod(_padded(rows, columns // _NV_RUN))),
            _CODES: (8, rows * columns // 2),
        },
    ),
)
