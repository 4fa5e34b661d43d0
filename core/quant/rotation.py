"""The Hadamard rotation of the `convrot` formats. It spreads outliers over their group, and is its own inverse."""

from functools import cache, reduce

import torch

from ..engine import Step
from ..steps.functions import Blockwise

GROUP = 256  # the columns that we rotate together
GROUPS = (4, 16, 64, 256, 1024)  # those that we read


@cache
def _hadamard(size: int) -> torch.Tensor:
    four = 1 - 2 * torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
    return reduce(torch.kron, [four / 2] * (GROUPS.index(size) + 1))


def rotated(values: Step, group: int = GROUP) -> Step:
    return Blockwise(lambda runs: runs @ _hadamard(group).T, [values], values.numel // group, group, values.origin)
