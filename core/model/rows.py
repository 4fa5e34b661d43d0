"""Joins, cuts and reorders rows. Plain tensors and GGUF's blocks keep their bits; other formats are decoded."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from ..engine import Step
from ..steps.functions import Blockwise
from ..steps.pieces import Pieces, Transposed, halves_swapped, part_of
from .dtypes import FP32
from .tensor import BlockTensor, LazyTensor, PlainTensor

Arrange = Callable[[Sequence[Step]], Step]


def joined(pieces: Sequence[LazyTensor], label: str) -> LazyTensor:
    shape = (sum(piece.rows for piece in pieces), *pieces[0].shape[1:])
    return _moved(pieces, shape, lambda steps: Pieces([(step, 0, step.numel) for step in steps], label))


def swapped(tensor: LazyTensor) -> LazyTensor:
    return _moved([tensor], tensor.shape, lambda steps: halves_swapped(steps[0]))


def part(tensor: LazyTensor, rows: range) -> LazyTensor:
    def cut(steps: Sequence[Step]) -> Step:
        width = steps[0].numel // max(tensor.rows, 1)
        return part_of(steps[0], rows.start * width, rows.stop * width)

    return _moved([tensor], (len(rows), *tensor.shape[1:]), cut)


def deinterleaved(tensor: LazyTensor, groups: int, stride: int) -> LazyTensor:
    """Within each group of rows, put every `stride`-th row together: with 2, the even rows and then the odd ones."""

    def arrange(steps: Sequence[Step]) -> Step:
        step, width = steps[0], steps[0].numel // tensor.rows

        def transpose(runs: torch.Tensor) -> torch.Tensor:
            return runs.view(len(runs), -1, stride, width).transpose(1, 2)

        return Blockwise(transpose, [step], groups, step.numel // groups, step.origin, step.dtype)

    return _moved([tensor], tensor.shape, arrange)


def transposed(matrix: LazyTensor) -> PlainTensor:
    return _arranged([matrix], matrix.shape[::-1], lambda steps: Transposed(steps[0], matrix.rows))


def _moved(pieces: Sequence[LazyTensor], shape: tuple[int, ...], arrange: Arrange) -> LazyTensor:
    packed = [piece for piece in pieces if isinstance(piece, BlockTensor) and piece.has_whole_rows]
    if len(packed) < len(pieces) or len({piece.format for piece in packed}) > 1:
        return _arranged(pieces, shape, arrange)
    data = arrange([piece.codes.data for piece in packed])
    codes = replace(packed[0].codes, shape=(data.numel,), data=data)
    return replace(packed[0], shape=shape, codes=codes, rounded_from=_exact(pieces, shape, arrange))


def _arranged(pieces: Sequence[LazyTensor], shape: tuple[int, ...], arrange: Arrange) -> PlainTensor:
    plain = [piece for piece in pieces if isinstance(piece, PlainTensor)]
    if len(plain) == len(pieces) and len({(piece.dtype, piece.is_rounded) for piece in plain}) == 1:
        result = replace(plain[0], shape=shape, data=arrange([piece.data for piece in plain]))
    else:
        widest = max(pieces, key=lambda piece: piece.nbytes / max(piece.numel, 1))
        result = replace(widest.with_values(arrange([piece.values for piece in pieces])), shape=shape)
    result = replace(result, rounded_from=_exact(pieces, shape, arrange))
    if result.dtype.bits <= 8 or not any(piece.narrow_source for piece in pieces):
        return result
    before = PlainTensor(shape, FP32, arrange([piece.unedited or piece.values for piece in pieces]))
    return replace(result, made_from=before, is_edited=any(piece.unedited for piece in pieces))


def _exact(pieces: Sequence[LazyTensor], shape: tuple[int, ...], arrange: Arrange) -> LazyTensor | None:
    return _arranged([it.exact for it in pieces], shape, arrange) if any(it.rounded_from for it in pieces) else None
