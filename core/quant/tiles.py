"""A one-byte scale for each short run of values, as the formats of NVIDIA's tensor cores have."""

import math

import torch

from ..engine import Step
from ..model.dtypes import E4M3, UINT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Whole
from .names import SCALE


def _padded(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % 128, columns + -columns % 4


def tiled(scales: Step, rows: int) -> PlainTensor:
    """One-byte scales in the order that cuBLAS reads: tiles of 128 by 4, each with its rows interleaved."""
    shape = _padded(rows, scales.numel // rows)

    def tile(flat: torch.Tensor) -> torch.Tensor:
        grid = torch.zeros(shape, dtype=torch.uint8)
        grid[:rows, : len(flat) // rows] = flat.view(torch.uint8).view(rows, -1)
        return grid.view(-1, 4, 32, shape[1] // 4, 4).permute(0, 3, 2, 1, 4).contiguous().view(scales.dtype)

    step = Whole(tile, [scales], math.prod(shape), scales.origin, dtype=scales.dtype)
    return PlainTensor(shape, UINT8 if scales.dtype == torch.uint8 else E4M3, step)


def untiled(tensor: QuantizedTensor, run: int) -> Step:
    stored, (rows, columns) = tensor.parts[SCALE].data, tensor.shape
    shape = _padded(rows, columns // run)

    def untile(flat: torch.Tensor) -> torch.Tensor:
        tiles = flat.view(torch.uint8).view(-1, shape[1] // 4, 32, 4, 4)
        return tiles.permute(0, 3, 2, 1, 4).reshape(shape)[:rows, : columns // run]

    return Whole(untile, [stored], tensor.numel // run, stored.origin, dtype=torch.uint8)


def times_run_scales(codes: Step, scales: Step) -> Step:
    return Blockwise(torch.mul, [codes, scales], scales.numel, codes.numel // scales.numel, codes.origin)


def tiled_size(shape: tuple[int, ...], run: int) -> int:
    return math.prod(_padded(shape[0], shape[1] // run))
