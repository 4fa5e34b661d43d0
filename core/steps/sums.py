from collections.abc import Sequence

import torch

from ..engine import Step, Workspace
from .casts import Widen, widen


class WeightedSum(Step):
    """A sum of steps times weights. Each product and sum is rounded alone, never fused, so every machine agrees."""

    def __init__(self, terms: Sequence[tuple[Step, float]], origin: str) -> None:
        # Widening each input here, into one buffer, keeps a sum of many in the cache.
        inputs = [values.inputs[0] if isinstance(values, Widen) else values for values, _ in terms]
        super().__init__(inputs[0].numel, torch.float32, origin, inputs)
        self.hides_non_finite = any(isinstance(values, Widen) and values.hides_non_finite for values, _ in terms)
        self.weights = [weight for _, weight in terms]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        def product(index: int, into: torch.Tensor) -> torch.Tensor:
            values = given[index] if given[index].dtype == torch.float32 else widen(given[index], into, work)
            return values if self.weights[index] == 1 else torch.mul(values, self.weights[index], out=into)

        total, scratch = product(0, out), work.scratch(out.numel())
        for index in range(1, len(given)):
            total = torch.add(total, product(index, scratch), out=out)
        if total is not out:
            out.copy_(total)


def difference(a: Step, b: Step, origin: str) -> Step:
    return WeightedSum([(a, 1.0), (b, -1.0)], origin)
