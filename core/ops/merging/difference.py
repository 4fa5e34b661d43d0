"""A, plus what B has over C."""

from collections.abc import Callable

import torch

from ...basics.wording import require_choice
from ...engine import Step
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, nearest_of
from ...ratios import Weight, per_key
from ...steps.functions import Chunked, Whole
from ...steps.sums import WeightedSum, difference
from .geometry import inner
from .lineup import Lineup


def add(a: Step, b: Step, c: Step, label: str) -> Step:
    return difference(b, c, label)


def train_difference(a: Step, b: Step, c: Step, label: str) -> Step:
    """Less of the difference where A has already moved towards B."""

    def scaled(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> torch.Tensor:
        remaining, change = (b - a).abs(), b - c
        return change * (1.8 * (remaining / (remaining + change.abs())).nan_to_num(0))

    return Chunked(scaled, [a, b, c], label)


def perpendicular(a: Step, b: Step, c: Step, label: str) -> Step:
    """Only the part of B's change that does not lie along A's."""

    def overlap(u: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        length = inner(u, u)
        return torch.tensor(inner(u, v) / length if length else 0.0)

    changes = [difference(a, c, label), difference(b, c, label)]
    return Chunked(lambda u, v, along: v - along * u, changes, label, [Whole(overlap, changes, 1, label)])


# Each gives what is added to A, at strength 1.
METHODS: dict[str, Callable[[Step, Step, Step, str], Step]] = {
    "add": add,
    "train_difference": train_difference,
    "perpendicular": perpendicular,
}


def add_difference(
    state_dict_a: StateDict,
    state_dict_b: StateDict,
    state_dict_c: StateDict,
    strength: Weight = 1.0,
    method: str = "add",
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Add Difference",
) -> StateDict:
    """A + strength (B - C). Where B or C lacks a tensor, A's stays."""
    require_choice("method", method, METHODS)
    models = {"state_dict_a": state_dict_a, "state_dict_b": state_dict_b, "state_dict_c": state_dict_c}
    lineup = Lineup(models, keys, on_mismatch, label)
    lineup.report.add("Method", method)
    strengths = per_key(strength, state_dict_a, "strength", lineup.report, lineup.keys)

    def merge(key: str, a: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        b, c = others
        if b is None or c is None:
            return a
        change = METHODS[method](a.values, b.values, c.values, label)
        total = WeightedSum([(a.values, 1.0), (change, strengths[key])], label)
        return a.with_values(total, nearest_of(a, [(b, strengths[key])]))

    return lineup.merged(merge, lambda key, index: strengths[key] != 0)
