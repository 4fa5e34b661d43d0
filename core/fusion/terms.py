"""Widening, scaling and summing, as data: a kernel works them out on the way to its own result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..engine import Step
from ..steps.casts import Widen, widened
from ..steps.scales import MultiplyByScales
from ..steps.sums import WeightedSum

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)  # that kernels know


@dataclass(frozen=True)
class Term:
    """Stored values times their one scale, times a weight. Each product is rounded to fp32."""

    stored: Step
    scale: Step | None = None
    weight: float = 1.0


@dataclass(frozen=True)
class Sum:
    """Terms that are added from left to right."""

    terms: tuple[Term, ...]

    @classmethod
    def of(cls, step: Step) -> "Sum":
        return cls((Term(step if step.dtype in DTYPES else widened(step)),))

    @property
    def bytes_per_value(self) -> int:
        return sum(term.stored.dtype.itemsize for term in self.terms)

    @property
    def is_one_unweighted(self) -> bool:
        return len(self.terms) == 1 and self.terms[0].weight == 1


def is_sum(step: Step) -> bool:
    return (
        isinstance(step, WeightedSum)
        or (isinstance(step, Widen) and step.inputs[0].dtype in DTYPES)
        or (isinstance(step, MultiplyByScales) and step.whole_inputs[0].numel == 1)
    )


def as_sum(step: Step, operands: Sequence[Sum]) -> Sum:
    """The step as a sum. It takes in the terms of `operands`, its inputs, wherever the roundings stay the same."""
    terms = operands[0].terms
    if isinstance(step, MultiplyByScales):
        has_room = operands[0].is_one_unweighted and not terms[0].scale
        return Sum((Term(terms[0].stored if has_room else step.inputs[0], step.whole_inputs[0]),))
    if isinstance(step, WeightedSum):
        terms = ()
        for values, operand, weight in zip(step.inputs, operands, step.weights, strict=True):
            if weight == 1 and not terms:
                terms = operand.terms
            else:
                terms += (replace(operand.terms[0] if operand.is_one_unweighted else Term(values), weight=weight),)
    return Sum(terms)
