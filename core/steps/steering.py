"""A parent's part in the merge that acts like each parent on its own inputs. docs/methods.md has the method."""

from collections.abc import Sequence
from functools import partial

import torch

from ..engine import Step
from .functions import RowWise, Whole
from .rounding import Correlations


class Steering:
    """For the inputs H of one layer in each parent, it multiplies a matrix by that parent's H over the sum of all."""

    def __init__(self, parents: Sequence[Correlations], weights: Sequence[float], label: str) -> None:
        self._width, self._label = parents[0].diagonal.numel, label
        given = [step for it in parents for step in (it.diagonal, it.directions)]
        rank = sum(it.directions.numel for it in parents) // self._width
        self._table_of = lambda parent: Whole(
            partial(_table, weights, parent), given, (1 + 2 * rank) * self._width, label, copies=6
        )

    def __call__(self, matrix: Step, parent: int) -> Step:
        return RowWise(_steered, matrix, self._width, self._label, [self._table_of(parent)])


def _table(weights: Sequence[float], parent: int, *sketches: torch.Tensor) -> torch.Tensor:
    """By Woodbury's identity, that ratio is a diagonal plus a product of two thin matrices. Returns the three."""
    width = len(sketches[0])
    diagonals = [weight * it.double() for weight, it in zip(weights, sketches[::2], strict=True)]
    directions = [weight**0.5 * it.double().view(-1, width) for weight, it in zip(weights, sketches[1::2], strict=True)]
    total, every = torch.stack(diagonals).sum(0), torch.cat(directions)
    own = torch.cat([it * (number == parent) for number, it in enumerate(directions)])
    core = (every / total) @ every.T
    core.diagonal().add_(1)
    share = diagonals[parent] / total
    return torch.cat([share[None], own - every * share, torch.linalg.solve(core, every / total)])


def _steered(_: slice, rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    table = table.view(-1, rows.shape[1])
    into, back = table[1:].chunk(2)
    return torch.addmm(rows * table[0], rows @ into.T, back)
