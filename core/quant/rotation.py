"""The Hadamard rotation of the `convrot` formats. It spreads outliers over their group, and is its own inverse."""

from collections.abc import Mapping
from functools import cache, reduce
from typing import Any

import torch

from ..engine import Step
from ..model.state_dict import StateDict
from ..model.tensor import QuantizedTensor
from ..steps.functions import Blockwise
from ..steps.rounding import Correlations
from .format import Format
from .inputs import to_integers
from .stored import fields_of

GROUP_FIELD = "convrot_groupsize"
USUAL_GROUP = 256
_GROUPS = (4, 16, 64, 256, 1024)


class RotatedFormat(Format):
    """It quantizes each `group` of columns after a rotation. ComfyUI rotates the layer's inputs to match."""

    input_limit = 127  # the largest code of those inputs

    def __init__(self, group: int = USUAL_GROUP) -> None:
        self.group, self.multiples = group, (4, group)
        self.input_rounding = to_integers(self.input_limit, group)

    def prepared(self, values: Step) -> Step:
        return rotated(values, self.group)

    def prepared_inputs(self, inputs: Correlations) -> Correlations:
        def evened(groups: torch.Tensor) -> torch.Tensor:
            return groups.mean(1, keepdim=True).expand_as(groups)

        old = inputs.diagonal
        diagonal = Blockwise(evened, [old], old.numel // self.group, self.group, old.origin)
        return Correlations(diagonal, self.prepared(inputs.directions), self.prepared(inputs.held_out))

    def for_layer(self, state_dict: StateDict, key: str) -> Format | None:
        """A width that is no multiple of 256 is rotated in groups of 64, as in published files."""
        formats = (self, type(self)(64))
        return next((it for it in formats if it.fits(state_dict.tensors[key].shape)), None)

    @property
    def shape_rule(self) -> str:
        return "rows in multiples of 4 and columns in multiples of 64"

    def like(self, layer: QuantizedTensor) -> Format:
        return type(self)(group_of(fields_of(layer.tag), layer.shape[1]))

    def is_rotated_as(self, layer: QuantizedTensor) -> bool:
        return group_of(fields_of(layer.tag), layer.shape[1]) == self.group


def group_of(fields: Mapping[str, Any], columns: int) -> int:
    """The size of the groups that a tag gives, or 0 if a layer of this width cannot have it."""
    group = fields.get(GROUP_FIELD, USUAL_GROUP)
    return int(group) if group in _GROUPS and columns and columns % group == 0 else 0


def rotated(values: Step, group: int) -> Step:
    return Blockwise(lambda runs: runs @ _hadamard(group).T, [values], values.numel // group, group, values.origin)


@cache
def _hadamard(size: int) -> torch.Tensor:
    four = 1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    return reduce(torch.kron, [four / 2] * (_GROUPS.index(size) + 1))
