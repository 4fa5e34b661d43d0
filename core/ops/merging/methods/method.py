from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations_with_replacement

import torch

from ....engine import Step
from ....steps.functions import Chunked, Function, Summary, Whole
from ....steps.sums import WeightedSum
from .sparsifiers import Sparsifier, Thinning

Products = list[list[float]]  # the inner product of each tensor with each


@dataclass(frozen=True)
class Method:
    """A merge method. Its function gets whole tensors in their shape, unless the fields allow a cheaper way."""

    name: str
    function: Function  # it must not change what it is given
    parameters: tuple[str, ...] = ()
    is_linear: bool = False  # a weighted sum of its tensors: it is called only to learn the weights
    is_elementwise: bool = False  # it may be given flat pieces, and so streams
    # What an elementwise function must know of the whole flat tensors, such as an angle: its last tensor.
    # It is computed from the table of their inner products.
    statistics: Function | None = None
    statistics_size: int = 1

    takes_differences: bool = False  # Add Difference: it gets A - C and B - C
    sparsifier: Sparsifier | None = None  # Merge Deltas: thins each delta to `density` first
    least_models: int = 1
    averages: bool = False  # it divides by the weights
    needs_positive_total: bool = False  # of the weights

    def thinned(self, delta: Step, thinning: Thinning) -> Step:
        return self.sparsifier(delta, thinning) if self.sparsifier and thinning.density < 1 else delta

    def step(self, inputs: Sequence[Step], shape: tuple[int, ...], label: str, **offered: object) -> Step:
        parameters = {name: offered[name] for name in self.parameters}
        function = partial(self.function, **parameters)
        if self.is_linear:
            weights = function(*torch.eye(len(inputs), dtype=torch.float64, device="cpu")).tolist()
            terms = list(zip(inputs, weights, strict=True))
            return WeightedSum([term for term in terms if term[1]] or terms, label)
        if not self.is_elementwise:
            return Whole(partial(_in_shape, function, shape), inputs, inputs[0].numel, label, copies=len(inputs) + 1)
        if self.statistics is None:
            return Chunked(function, inputs, label)
        measure, count = partial(self.statistics, **parameters), len(inputs)
        products = Summary(_inner_products, inputs, count**2, label)
        statistics = Whole(lambda it: measure(it.view(count, count).tolist()), [products], self.statistics_size, label)
        return Chunked(function, inputs, label, [statistics])


def _inner_products(*pieces: torch.Tensor) -> torch.Tensor:
    """The Gram matrix of the pieces, in fp64 so that the sums neither drift nor overflow."""
    wide = [piece.double() for piece in pieces]
    table = torch.empty(len(wide), len(wide), dtype=torch.float64)
    for one, other in combinations_with_replacement(range(len(wide)), 2):
        table[one, other] = table[other, one] = wide[one] @ wide[other]
    return table


def _in_shape(function: Function, shape: tuple[int, ...], *flats: torch.Tensor) -> torch.Tensor:
    return function(*(flat.view(shape) for flat in flats))
