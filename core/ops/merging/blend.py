"""Two models, with B's share."""

import math
from functools import partial

import torch

from ...basics.wording import require_choice
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...ratios import Weight, per_key
from ...steps.functions import Chunked, Whole
from .geometry import cosine
from .lineup import Lineup
from .weighted import weighted_sum

_PARALLEL = 0.9995  # beyond this cosine the arc is a line, or has no one direction


def linear(a: LazyTensor, b: LazyTensor, share: float, label: str) -> LazyTensor:
    return weighted_sum(a, [b], [1 - share, share], label)


def slerp(a: LazyTensor, b: LazyTensor, share: float, label: str) -> LazyTensor:
    shares = Whole(partial(_arc_shares, share), [a.values, b.values], 2, label)
    mixed = Chunked(lambda x, y, p: p[0] * x + p[1] * y, [a.values, b.values], label, [shares])
    return a.with_values(mixed, b if share > 0.5 else a)


def _arc_shares(share: float, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    closeness = cosine(a, b, if_zero=1.0)
    if abs(closeness) > _PARALLEL:
        return torch.tensor([1 - share, share])
    angle = math.acos(closeness)
    return torch.tensor([math.sin((1 - share) * angle), math.sin(share * angle)]) / math.sin(angle)


METHODS = {"linear": linear, "slerp": slerp}


def blend(
    state_dict_a: StateDict,
    state_dict_b: StateDict,
    share_b: Weight = 0.5,
    method: str = "linear",
    keys: str = "",
    on_mismatch: str = "stop",
    *,
    label: str = "Blend",
) -> StateDict:
    """From A at a share of 0 to B at 1, along a line or an arc."""
    require_choice("method", method, METHODS)
    lineup = Lineup({"state_dict_a": state_dict_a, "state_dict_b": state_dict_b}, keys, on_mismatch, label)
    lineup.report.add("Method", method)
    shares = per_key(share_b, state_dict_a, "share_b", lineup.report, lineup.keys)

    def merge(key: str, a: LazyTensor, others: list[LazyTensor | None]) -> LazyTensor:
        (b,) = others
        return a if b is None else (linear if shares[key] == 1 else METHODS[method])(a, b, shares[key], label)

    return lineup.merged(merge, lambda key, index: shares[key] != 0)
