"""What an adapter does to a weight, as steps."""

import math
from collections.abc import Sequence

import torch

from ..engine import Step, Workspace
from ..steps.functions import Chunked, RowWise, Whole
from ..steps.scales import MultiplyByScales, Squares
from ..steps.sums import WeightedSum
from .adapters import Adapter
from .kinds import lora, lora_factors, rows_together

Shape = tuple[int, ...]
_FEW_ROWS = 4


def change_of(adapter: Adapter, label: str, strength: float = 1.0) -> Step:
    """The change that an adapter adds to a weight, for the kinds that need no base."""
    if adapter.shape and adapter.kind and adapter.kind.takes_rows:
        return _ByRows(adapter, adapter.shape, adapter.scale * strength, label)
    return WeightedSum([(adapter.parts["diff"].values, adapter.scale * strength)], label)


def applied(adapter: Adapter, weight: Step, shape: Shape, strength: float, label: str) -> Step:
    """The weight plus the adapter's change. DoRA then rescales each row or column. A replacement ignores strength."""
    if "set_weight" in adapter.parts:
        return adapter.parts["set_weight"].values
    share = 1.0 if adapter.lengths else strength
    if adapter.kind and adapter.kind.needs_base:
        tuned = WeightedSum([(weight, 1.0), (_from_base(adapter, weight, shape, strength, label), share)], label)
    else:
        tuned = WeightedSum([(weight, 1.0), (change_of(adapter, label, share), 1.0)], label)
    if not adapter.lengths:
        return tuned

    axis = length_axis(adapter, shape)
    # For rows, ComfyUI's loader divides by the length before the change, where trainers take the one after it.
    is_as_in_comfy = axis == 0 and "dora_scale" in adapter.parts and not adapter.is_lycoris
    squares = Squares(weight if is_as_in_comfy else tuned, shape, axis)
    factors = Whole(_stretches, [adapter.lengths.values, squares], shape[axis], label)
    width = math.prod(shape[1:])
    stretched = MultiplyByScales(tuned, factors, width, (1, width) if axis == 0 else (shape[0], width // shape[1]))
    return Chunked(lambda before, after: torch.lerp(before, after, strength), [weight, stretched], label)


def length_axis(adapter: Adapter, shape: Shape) -> int:
    return 0 if "magnitude" in adapter.parts or (adapter.lengths and adapter.lengths.shape[:1] == shape[:1]) else 1


def _stretches(lengths: torch.Tensor, squares: torch.Tensor) -> torch.Tensor:
    return lengths / (squares.sqrt().float() + torch.finfo(torch.float32).eps)


def _from_base(adapter: Adapter, weight: Step, shape: Shape, strength: float, label: str) -> Step:
    height = rows_together(adapter.hollow_parts)

    def change(runs: slice, base: torch.Tensor, *flats: torch.Tensor) -> torch.Tensor:
        parts = adapter.shaped(flats) | {"base": base.view(-1, *shape[1:]), "strength": base.new_tensor(strength)}
        return adapter.delta(parts, slice(runs.start * height, runs.stop * height)) * adapter.scale

    return RowWise(change, weight, height * math.prod(shape[1:]), label, adapter.steps)


class _ByRows(Step):
    temporaries = 2

    def __init__(self, adapter: Adapter, shape: Shape, scale: float, label: str) -> None:
        super().__init__(math.prod(shape), torch.float32, label, whole_inputs=adapter.steps)
        self._adapter, self._width, self._scale = adapter, math.prod(shape[1:]), scale

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        parts = self._adapter.shaped(given)
        rows = slice(start // self._width, -(-(start + len(out)) // self._width))
        if self._adapter.kind and self._adapter.kind.delta is lora:
            self._multiply(*lora_factors(parts | {"up": parts["up"][rows] * self._scale}), start, out)
            return
        if "up" in parts:  # the small factor takes the scale
            change = self._adapter.delta(parts | {"up": parts["up"][rows] * self._scale})
        else:
            change = self._adapter.delta(parts, rows).mul_(self._scale)
        out.copy_(change.reshape(-1)[start % self._width :][: len(out)])

    def _multiply(self, up: torch.Tensor, down: torch.Tensor, start: int, out: torch.Tensor) -> None:
        """Whole rows go straight into the chunk. A cut one is taken from a few, since BLAS rounds one row otherwise."""
        skipped = start % self._width
        if len(up) < 3 * _FEW_ROWS:
            out.copy_((up @ down).view(-1)[skipped:][: len(out)])
            return
        head, tail = _FEW_ROWS * self._width - skipped, (len(up) - _FEW_ROWS) * self._width - skipped
        out[:head] = (up[:_FEW_ROWS] @ down).view(-1)[skipped:]
        torch.mm(up[_FEW_ROWS:-_FEW_ROWS], down, out=out[head:tail].view(-1, self._width))
        out[tail:] = (up[-_FEW_ROWS:] @ down).view(-1)[: len(out) - tail]
