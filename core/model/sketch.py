"""Which inputs of a layer rise and fall together, in a few numbers for each channel. docs/methods.md has the method."""

from dataclasses import dataclass

import torch

from ..engine import Step
from ..steps.casts import widened
from ..steps.functions import Chunked, Whole
from ..steps.pieces import Pieces
from ..steps.rounding import Correlations
from ..steps.sources import InMemory

RANK = 32  # the directions that a sketch keeps
HELD_OUT = 8  # random sums of tokens, from which an error can be estimated
_RIDGE = 0.1  # of the mean energy: what other prompts may bring to any channel
_PRIOR_TOKENS = 8  # a sketch of this many tokens is trusted as much as knowing nothing


@dataclass(frozen=True, eq=False)
class Sketch:
    """For a layer's inputs X, with a row for each token: X'X is close to diag(rest) + directions' directions."""

    matrix: torch.Tensor  # in bf16, with a column for each channel: `rest`, then `held_out`, then `directions`
    tokens: int  # in X
    is_transposed: bool = False  # the weight has a row for each channel, as GPT-2 stores it

    @property
    def rest(self) -> torch.Tensor:
        return self.matrix[0]

    @property
    def held_out(self) -> torch.Tensor:
        """Each row is a sum, with random factors, of tokens that are not in X."""
        return self.matrix[1 : 1 + HELD_OUT]

    @property
    def directions(self) -> torch.Tensor:
        return self.matrix[1 + HELD_OUT :]

    def correlations(self, origin: str, ridge: float = _RIDGE, with_held_out: bool = False) -> Correlations:
        """For one token. The diagonal has a ridge, which outweighs the directions where tokens are few.

        `with_held_out` makes further directions of the held-out sums, among which a trigger word may be.
        """

        def with_ridge(rest: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
            energy = float(rest.double().sum() + directions.double().square().sum()) / len(rest)
            return (rest.double() + (ridge + _PRIOR_TOKENS / self.tokens) * (energy or 1)) / self.tokens

        sums: Step
        rest, held_out, sums = (InMemory(it.view(-1), origin) for it in (self.rest, self.held_out, self.directions))
        if with_held_out:
            parts = (widened(sums), Chunked(lambda it: it * HELD_OUT**-0.5, [held_out], origin))
            sums = Pieces([(it, 0, it.numel) for it in parts], origin)
        diagonal = Whole(with_ridge, [rest, sums], rest.numel, origin)
        directions = Chunked(lambda it: it.float() * self.tokens**-0.5, [sums], origin)
        return Correlations(diagonal, directions, widened(held_out), self.is_transposed)

    def equals(self, other: "Sketch") -> bool:
        return self.tokens == other.tokens and torch.equal(self.matrix, other.matrix)

    def __add__(self, other: "Sketch") -> "Sketch":
        # The two share their random factors row for row, so each is folded into rows of its own.
        held_out = torch.cat([self.held_out, other.held_out]).double().unflatten(0, (HELD_OUT, 2)).sum(1)
        both = torch.cat([self.directions, other.directions]).double()
        weakest_first = torch.linalg.eigh(both @ both.T).eigenvectors.T @ both
        rest = self.rest.double() + other.rest + weakest_first[:-RANK].square().sum(0)
        matrix = torch.cat([rest[None], held_out, weakest_first[-RANK:]]).bfloat16()
        return Sketch(matrix, self.tokens + other.tokens, self.is_transposed)
