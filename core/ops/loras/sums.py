"""Adding and cutting adapters. Two factors stay two factors; the other kinds go through their full difference."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...engine import Step
from ...lora.adapters import BESIDE_FACTORS, Adapter, with_scale_in_a_part
from ...lora.changes import Shape, change_of
from ...model import rows
from ...model.dtypes import BF16, BY_NAME, FP32, DType
from ...model.tensor import LazyTensor, PlainTensor
from ...steps.functions import Whole
from ...steps.pieces import Pieces
from ...steps.sources import Zeros
from ...steps.sums import WeightedSum

_ONE = PlainTensor.of(torch.ones(()), "a constant").data


@dataclass(frozen=True)
class Summand:
    adapter: Adapter
    first_row: int = 0


def shape_of(adapter: Adapter) -> Shape:
    assert adapter.shape is not None
    return adapter.shape


def dtype_of(adapters: Sequence[Adapter]) -> DType:
    parts = [part for it in adapters for name, part in it.parts.items() if name not in ("alpha", *BESIDE_FACTORS)]
    dtypes = {it.dtype if isinstance(it, PlainTensor) and it.dtype.bits > 8 else BF16 for it in parts}
    if dtypes == {BY_NAME["fp16"], BF16}:  # fp16 has all of bf16's digits, and a LoRA needs no more range
        return BY_NAME["fp16"]
    return dtypes.pop() if len(dtypes) == 1 else FP32


def sum_adapters(terms: Sequence[Summand], shape: Shape, is_linear: bool, label: str) -> Adapter:
    """The exact sum as one adapter. It is a `.diff` only if the weight's very shape is known, as when `is_linear`."""
    adapters = [term.adapter for term in terms]
    dtype = dtype_of(adapters)
    if all(it.is_plain for it in adapters):
        parts = _joined(terms, shape, dtype, label)
    elif is_linear or len(shape) != 2 or any("diff" in it.parts for it in adapters):
        parts = {"diff": PlainTensor(shape, dtype, _added(terms, shape, label), is_rounded=False)}
    else:
        parts = _with_identity(_added(terms, shape, label), shape, dtype, label)
    return replace(adapters[0], parts=parts, scale=1.0, keys=tuple(key for it in adapters for key in it.keys))


def as_factors(adapter: Adapter, label: str) -> Adapter:
    """The adapter as two exact factors, at whatever rank that takes."""
    shape = shape_of(adapter)
    parts = _with_identity(_added([Summand(adapter)], shape, label), shape, dtype_of([adapter]), label)
    return replace(adapter, parts=parts, scale=1.0)


def settled(adapter: Adapter, folds_alpha: bool, label: str) -> Adapter:
    """The adapter with its scale, and with `folds_alpha` its alpha too, multiplied into its parts."""
    extras = {name: part for name, part in adapter.parts.items() if name in BESIDE_FACTORS}
    bare = replace(adapter, parts={name: part for name, part in adapter.parts.items() if name not in extras})
    if bare.is_plain and (adapter.scale != 1 or (folds_alpha and "alpha" in adapter.parts)):
        folded = sum_adapters([Summand(bare)], shape_of(bare), False, label)
        return replace(folded, parts={**folded.parts, **extras})
    return with_scale_in_a_part(adapter, label)


def cut(adapter: Adapter, span: range, swaps_halves: bool, is_linear: bool, label: str) -> Adapter:
    """The adapter for the output rows in `span`, or for all rows with their halves swapped."""
    if not adapter.is_plain and "diff" not in adapter.parts:
        adapter = sum_adapters([Summand(adapter)], shape_of(adapter), is_linear, label)
    name = "up" if adapter.is_plain else "diff"
    part = rows.swapped(adapter.parts[name]) if swaps_halves else rows.part(adapter.parts[name], span)
    return replace(adapter, parts={**adapter.parts, name: part})


def factor_shapes(shape: Shape, rank: int) -> tuple[Shape, Shape]:
    return (shape[0], rank, *[1] * (len(shape) - 2)), (rank, *shape[1:])


def _joined(terms: Sequence[Summand], shape: Shape, dtype: DType, label: str) -> dict[str, LazyTensor]:
    """Concatenate the factors along the rank. Each takes the root of the scale, so that neither underflows in fp16."""

    ranks = [term.adapter.parts["down"].rows for term in terms]

    def factor(name: str, factor_shape: Shape) -> PlainTensor:
        own = [_only(term.adapter, name, "alpha") for term in terms]

        def join(*flats: torch.Tensor) -> torch.Tensor:
            remaining = iter(flats)
            pieces = []
            for term, adapter, rank in zip(terms, own, ranks, strict=True):
                parts = adapter.shaped([next(remaining) for _ in adapter.parts])
                scale = term.adapter.scale * (float(parts["alpha"]) / rank if "alpha" in parts else 1)
                piece = parts[name].flatten(1) * abs(scale) ** 0.5
                if name == "up":
                    margins = (0, 0, term.first_row, shape[0] - term.first_row - len(piece))
                    piece = torch.nn.functional.pad(piece * math.copysign(1, scale), margins)
                pieces.append(piece)
            return torch.cat(pieces, dim=1 if name == "up" else 0)

        step = Whole(join, [step for it in own for step in it.steps], math.prod(factor_shape), label, copies=2)
        return PlainTensor(factor_shape, dtype, step, is_rounded=False)

    up, down = factor_shapes(shape, sum(ranks))
    return {"up": factor("up", up), "down": factor("down", down)}


def _added(terms: Sequence[Summand], shape: Shape, label: str) -> Step:
    def placed(term: Summand) -> Step:
        change = change_of(term.adapter, label)
        zeros = Zeros(math.prod(shape), label)
        start = term.first_row * math.prod(shape[1:])
        return Pieces([(zeros, 0, start), (change, 0, change.numel), (zeros, start + change.numel, zeros.numel)], label)

    return WeightedSum([(placed(term), 1.0) for term in terms], label)


def _with_identity(matrix: Step, shape: Shape, dtype: DType, label: str) -> dict[str, LazyTensor]:
    rank = min(shape[0], matrix.numel // shape[0])
    identity = Whole(lambda one: one * torch.eye(rank), [_ONE], rank * rank, label)
    steps = (identity, matrix) if rank == shape[0] else (matrix, identity)
    factors = zip(("up", "down"), factor_shapes(shape, rank), steps, strict=True)
    return {name: PlainTensor(size, dtype, step, is_rounded=False) for name, size, step in factors}


def _only(adapter: Adapter, *names: str) -> Adapter:
    return replace(adapter, parts={name: part for name, part in adapter.parts.items() if name in names})
