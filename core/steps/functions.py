"""Steps made from a plain function on tensors. The function must not change what it is given."""

from collections.abc import Callable, Sequence

import torch

from ..engine import Span, Step, Workspace
from ..errors import WeightloomError
from ..wording import require_choice
from .rounding import finite_peak

Function = Callable[..., torch.Tensor]
DEVICES = ("auto", "cpu", "gpu")
CPU = torch.device("cpu")


def choose_device(name: str) -> torch.device:
    require_choice("device", name, DEVICES)
    if name == "gpu" and not torch.cuda.is_available():
        raise WeightloomError("`device` is gpu, but torch finds no CUDA or ROCm device. Set it to `auto` or `cpu`.")
    return torch.device("cuda", torch.cuda.current_device()) if name != "cpu" and torch.cuda.is_available() else CPU


class Chunked(Step):
    """The function sees the same flat range of each input, then each whole input."""

    def __init__(self, function: Function, inputs: Sequence[Step], origin: str, whole: Sequence[Step] = ()) -> None:
        super().__init__(inputs[0].numel, torch.float32, origin, inputs, whole)
        self._function = function

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.copy_(self._function(*given))


class RowWise(Step):
    """The function sees a slice of row numbers, those rows of the input, then each whole input."""

    def __init__(
        self,
        function: Function,
        matrix: Step,
        width: int,
        origin: str,
        whole: Sequence[Step] = (),
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(matrix.numel, dtype, origin, [matrix], whole)
        self._function, self._width, self._device = function, width, device

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        return [(self.inputs[0], start - start % self._width, stop + -stop % self._width)]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        matrix, (first, skipped) = given[0].view(-1, self._width), divmod(start, self._width)
        rows = slice(first, first + len(matrix))
        result = call_on(self._device, lambda *tensors: self._function(rows, *tensors), [matrix, *given[1:]])
        out.copy_(result.reshape(-1)[skipped : skipped + len(out)])


class Whole(Step):
    """The function sees all of every input, flat. `copies` is how many temporaries of the largest it makes."""

    is_whole = True

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Step],
        numel: int,
        origin: str,
        copies: int = 0,
        device: torch.device = CPU,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(numel, dtype, origin, whole_inputs=inputs)
        self.working_bytes = copies * max(4 * numel, *(step.nbytes for step in inputs))
        self._function, self._device = function, device

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.copy_(call_on(self._device, self._function, given).reshape(-1))
        if self.dtype == torch.float32:
            finite_peak(out, self.origin, work)


def call_on(device: torch.device, function: Function, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    if device != CPU:
        try:
            return function(*(tensor.to(device) for tensor in tensors))
        except torch.cuda.OutOfMemoryError:  # the sampler's model may fill it
            pass
    return function(*tensors)
