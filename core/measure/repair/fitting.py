"""Ridge regression for the change to a linear layer whose gated output best makes up for the dropped blocks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

_RIDGES = (3.0, 0.3, 0.03, 0.003)  # times the mean of the diagonal, each starting from the one before
_ITERATIONS = 12
_VALUES_AT_ONCE = 2**24  # rows are separate problems, so only some need be in memory


@dataclass(frozen=True)
class Tokens:
    """A layer's inputs, the gates on its output, and what the residual stream lacks, with one row for each token."""

    inputs: torch.Tensor
    gates: torch.Tensor
    missing: torch.Tensor


@dataclass(frozen=True)
class Correction:
    weight: torch.Tensor
    bias: torch.Tensor | None

    def added(self, given: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(output)
        return output + torch.nn.functional.linear(given.to(output.dtype), self.weight.to(output), bias)


def fit(tokens: Tokens, held_out: Tokens, has_bias: bool, device: torch.device, poll: Callable[[], None]) -> Correction:
    """Fit a correction, with the ridge that does best on `held_out`. The inputs are centred in place."""
    mean = tokens.inputs.mean(0) if has_bias else torch.zeros_like(tokens.inputs[0])
    for it in (tokens, held_out):
        it.inputs.sub_(mean)
    try:
        weight, bias = _solved(tokens, held_out, has_bias, device, poll)
    except torch.cuda.OutOfMemoryError:  # the model may fill the card
        weight, bias = _solved(tokens, held_out, has_bias, torch.device("cpu"), poll)
    weight = weight.bfloat16()
    return Correction(weight, (bias - weight.float() @ mean).bfloat16() if has_bias else None)


def _solved(
    tokens: Tokens, held_out: Tokens, has_bias: bool, device: torch.device, poll: Callable[[], None]
) -> tuple[torch.Tensor, torch.Tensor]:
    inputs, other_inputs = tokens.inputs.to(device), held_out.inputs.to(device)
    count, width = tokens.gates.shape
    weight, bias = torch.empty(width, inputs.shape[1]), torch.empty(width)
    step = max(1, _VALUES_AT_ONCE // max(count, inputs.shape[1]))
    for rows in (slice(start, start + step) for start in range(0, width, step)):
        gates, missing, other_gates, other_missing = (
            it[:, rows].to(device, torch.float32)
            for it in (tokens.gates, tokens.missing, held_out.gates, held_out.missing)
        )
        problem = _Problem(inputs, gates, missing, has_bias)
        least = torch.inf
        for ridge in _RIDGES:
            poll()
            problem.solve(ridge)
            predicted = other_gates * problem.applied(other_inputs, problem.solution)
            error = float((predicted - other_missing).square().sum())
            if least < torch.inf and not error < least:
                break
            least = error
            weight[rows], bias[rows] = problem.solution[:-1].T, problem.solution[-1]
    return weight, bias


class _Problem:
    """Minimises `|gates * (inputs @ x[:-1] + x[-1]) - missing|^2` plus a ridge, by conjugate gradients."""

    def __init__(self, inputs: torch.Tensor, gates: torch.Tensor, missing: torch.Tensor, has_bias: bool) -> None:
        self._inputs, self._squares, self._has_bias = inputs, gates.square(), has_bias
        self._wanted = self._adjoint(gates * missing)
        pieces = zip(inputs.split(1024), self._squares.split(1024), strict=True)
        diagonal = torch.zeros_like(self._wanted[:-1])
        for some_inputs, squares in pieces:
            diagonal.addmm_(some_inputs.square().T, squares)
        self._diagonal = torch.cat([diagonal, self._squares.sum(0, keepdim=True)]).clamp_(min=1e-30)
        self.solution = torch.zeros_like(self._wanted)

    def applied(self, inputs: torch.Tensor, solution: torch.Tensor) -> torch.Tensor:
        return torch.addmm(solution[-1], inputs, solution[:-1])

    def solve(self, ridge: float) -> None:
        penalty = ridge * self._diagonal[:-1].mean(0).expand_as(self._diagonal).clone()
        penalty[-1] = 0
        scaling = 1 / (self._diagonal + penalty)

        def normal(x: torch.Tensor) -> torch.Tensor:
            return self._adjoint(self.applied(self._inputs, x).mul_(self._squares)).addcmul_(penalty, x)

        residual = self._wanted - normal(self.solution)
        direction = residual * scaling
        size = (residual * direction).sum(0)
        for _ in range(_ITERATIONS):
            image = normal(direction)
            length = (size / (direction * image).sum(0)).nan_to_num_(0, 0, 0)
            self.solution.addcmul_(direction, length)
            scaled = residual.addcmul_(image, -length) * scaling
            size, before = (residual * scaled).sum(0), size
            direction = scaled.addcmul_(direction, (size / before).nan_to_num_(0, 0, 0))

    def _adjoint(self, weights: torch.Tensor) -> torch.Tensor:
        return torch.cat([self._inputs.T @ weights, weights.sum(0, keepdim=True) * self._has_bias])
