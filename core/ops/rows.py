"""Joining, cutting and turning rows. Plain tensors keep their bits, and quantized ones give their real values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..engine import Step
from ..model.dtypes import FP32
from ..model.tensor import LazyTensor, PlainTensor
from ..steps.pieces import Pieces, Transposed, halves_swapped, part_of


def joined(pieces: Sequence[LazyTensor], label: str) -> PlainTensor:
    shape = (sum(piece.rows for piece in pieces), *pieces[0].shape[1:])
    return _arranged(pieces, shape, lambda steps: Pieces([(step, 0, step.numel) for step in steps], label))


def swapped(tensor: LazyTensor) -> PlainTensor:
    return _arranged([tensor], tensor.shape, lambda steps: halves_swapped(steps[0]))


def part(tensor: LazyTensor, rows: range) -> PlainTensor:
    width = math.prod(tensor.shape[1:])
    shape = (len(rows), *tensor.shape[1:])
    return _arranged([tensor], shape, lambda steps: part_of(steps[0], rows.start * width, rows.stop * width))


def transposed(matrix: LazyTensor) -> PlainTensor:
    return _arranged([matrix], matrix.shape[::-1], lambda steps: Transposed(steps[0], matrix.rows))


def _arranged(
    pieces: Sequence[LazyTensor], shape: tuple[int, ...], arrange: Callable[[Sequence[Step]], Step]
) -> PlainTensor:
    plain = [piece for piece in pieces if isinstance(piece, PlainTensor)]
    if len(plain) == len(pieces) and len({(piece.dtype, piece.is_rounded) for piece in plain}) == 1:
        result = replace(plain[0], shape=shape, data=arrange([piece.data for piece in plain]))
    else:
        widest = max(pieces, key=lambda piece: piece.nbytes / max(piece.numel, 1))
        result = replace(widest.with_values(arrange([piece.values for piece in pieces])), shape=shape)
    if result.dtype.bits <= 8 or not any(piece.narrow_source for piece in pieces):
        return result
    before = PlainTensor(shape, FP32, arrange([piece.unedited or piece.values for piece in pieces]))
    return replace(result, made_from=before, is_edited=True)
