"""Steps made from a plain function `(out, *inputs)` that writes its result into `out`."""

from collections.abc import Callable, Sequence

import torch

from ..engine import Step, Workspace


class Whole(Step):
    """The function sees all of every input at once, flat."""

    is_whole = True

    def __init__(self, function: Callable[..., object], inputs: Sequence[Step], numel: int, origin: str) -> None:
        super().__init__(numel, torch.float32, origin, whole_inputs=inputs)
        self._function = function

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        self._function(out, *given)
