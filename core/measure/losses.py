"""What each of a layer's options would cost: the error of its output, as far as a profile tells its inputs."""

from collections.abc import Mapping

import torch

from ..engine import Progress
from ..fusion import stream
from ..model import rows
from ..model.profile import LayerInputs
from ..model.sketch import Sketch
from ..model.tensor import LazyTensor
from ..ops.quantizing.matmul import input_rounding_of
from ..steps.functions import Blockwise
from .options import Option


class Loss(Blockwise):
    """For each output of a layer, its squared error and its squared size."""

    def __init__(self, exact: LazyTensor, option: Option, inputs: LayerInputs, sketch: Sketch | None) -> None:
        matrices = [exact, option.sample]
        if len(inputs.energy) > 1:
            matrices = [rows.transposed(it) for it in matrices]
        origin = exact.values.origin
        whole = [(seen := sketch.correlations(origin)).diagonal, seen.directions] if sketch else []
        super().__init__(self._of_rows, [it.values for it in matrices], matrices[0].rows, 2, origin, whole=whole)
        self.option, self._energy = option, inputs.energy.view(1, -1)
        rounding = input_rounding_of(option.tensor)
        self._noise = rounding.noise(inputs).view(1, -1) if rounding else None

    def _of_rows(self, exact: torch.Tensor, rounded: torch.Tensor, *sketch: torch.Tensor) -> torch.Tensor:
        errors, squares = rounded - exact, exact.square()
        if sketch:
            diagonal, directions = sketch
            losses = (errors @ directions.view(-1, len(diagonal)).T).square().sum(1) + errors.square_() @ diagonal
        else:
            losses = errors.square_().mul_(self._energy).sum(1)
        if self._noise is not None:
            losses += (squares * self._noise).sum(1)
        return torch.stack([losses, squares.mul_(self._energy).sum(1)], 1)


def losses_of(
    options: Mapping[str, list[Option]],
    energies: Mapping[str, torch.Tensor],
    measured: Mapping[str, LayerInputs],
    sketches: Mapping[str, Sketch],
) -> dict[str, Loss]:
    losses = {}
    for key, (*lossy, exact) in options.items():
        inputs = measured.get(key) or LayerInputs.typical(energies.get(key, torch.ones(1, 1)))
        for option in lossy:
            losses[f"{key} as {option.tensor.encoding}"] = Loss(exact.sample, option, inputs, sketches.get(key))
    return losses


def measure(losses: Mapping[str, Loss], is_weighted: bool, progress: Progress | None, workers: int | None) -> None:
    """Give each option its `loss`."""
    sums = {name: torch.zeros(2, dtype=torch.float64, device="cpu") for name in losses}

    def add_up(name: str, start: int, pairs: torch.Tensor) -> None:
        sums[name] = sums[name] + pairs.view(-1, 2).double().sum(0)

    stream(losses, add_up, progress, workers)
    for name, loss in losses.items():
        option = loss.option
        share = option.sample.numel / option.tensor.numel
        error, signal = (sums[name] / share).tolist()
        # A profile tells how large a layer's output is. Large ones matter more, but not in proportion.
        option.loss = error / signal ** (0.5 if is_weighted else 1) if signal else 0.0
