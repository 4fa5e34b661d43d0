"""A one-byte scale for each short run of values, as the formats of NVIDIA's tensor cores have."""

import math
from collections.abc import Sequence

import torch

from ..engine import Span, Step, Workspace, read_whole
from ..model.dtypes import E4M3, UINT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Function
from ..steps.pieces import part_of
from .names import SCALE

_BAND = 128  # rows
_CLEARLY = 1.5


def _padded(rows: int, columns: int) -> tuple[int, int]:
    return rows + -rows % _BAND, columns + -columns % 4


class _Rearranged(Step):
    """A grid of bytes in another order, a band of rows at a time. `widths` are those of the input and the result."""

    is_arithmetic = False

    def __init__(self, function: Function, grid: Step, widths: tuple[int, int], rows: int, dtype: torch.dtype) -> None:
        super().__init__(rows * widths[1], dtype, grid.origin, [grid])
        self._function, self._width = function, widths[0]
        self._taken, self._given = (_BAND * width for width in widths)

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        first, last = start // self._given, -(-stop // self._given)
        return [(self.inputs[0], first * self._taken, min(last * self._taken, self.inputs[0].numel))]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        bands = self._function(given[0].view(torch.uint8).view(-1, self._width))
        out.view(torch.uint8).copy_(bands.reshape(-1)[start % self._given :][: len(out)])


def tiled(scales: Step, rows: int) -> PlainTensor:
    """One-byte scales in the order that cuBLAS reads: tiles of 128 by 4, each with its rows interleaved."""
    columns = scales.numel // rows
    height, width = _padded(rows, columns)

    def tile(grid: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(grid, (0, width - columns, 0, -len(grid) % _BAND))
        return padded.view(-1, 4, 32, width // 4, 4).permute(0, 3, 2, 1, 4)

    step = _Rearranged(tile, scales, (columns, width), height, scales.dtype)
    return PlainTensor((height, width), UINT8 if scales.dtype == torch.uint8 else E4M3, step)


def untiled(tensor: QuantizedTensor, run: int) -> Step:
    rows, columns = tensor.shape[0], tensor.shape[1] // run
    width = _padded(rows, columns)[1]
    return _Rearranged(
        lambda grid: _untile(grid)[:, :columns], tensor.parts[SCALE].data, (width, columns), rows, torch.uint8
    )


def _untile(grid: torch.Tensor) -> torch.Tensor:
    return grid.view(-1, grid.shape[1] // 4, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(grid.shape)


def is_in_plain_order(scales: PlainTensor, rows: int) -> bool:
    """True if scales that could be tiled are clearly not. It reads the first band of them.

    The rows and columns of a real weight differ in size, so in the right order they explain more of the scales.
    """

    def explained(grid: torch.Tensor) -> float:
        sizes = grid.float()  # the bits of a float are close to its logarithm
        return float(sizes.mean(0).var(correction=0) + sizes.mean(1).var())

    (band,) = read_whole({"": part_of(scales.data, 0, _BAND * (scales.numel // rows))}).values()
    grid = band.view(torch.uint8).view(_BAND, -1)
    return explained(grid) > _CLEARLY * explained(_untile(grid))


def times_run_scales(codes: Step, scales: Step) -> Step:
    return Blockwise(torch.mul, [codes, scales], scales.numel, codes.numel // scales.numel, codes.origin)


def tiled_size(shape: tuple[int, ...], run: int) -> int:
    return math.prod(_padded(shape[0], shape[1] // run))
