from collections.abc import Sequence

import torch

from ..engine import Step, Workspace


class WeightedSum(Step):
    """Products and sums are rounded separately, with no fused multiply-add, so every machine agrees."""

    def __init__(self, terms: Sequence[tuple[Step, float]], origin: str) -> None:
        super().__init__(terms[0][0].numel, torch.float32, origin, [values for values, _ in terms])
        self._weights = [weight for _, weight in terms]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        torch.mul(given[0], self._weights[0], out=out)
        product = work.scratch(out.numel())
        for values, weight in zip(given[1:], self._weights[1:], strict=True):
            out.add_(torch.mul(values, weight, out=product))


def difference(a: Step, b: Step, origin: str) -> Step:
    return WeightedSum([(a, 1.0), (b, -1.0)], origin)
