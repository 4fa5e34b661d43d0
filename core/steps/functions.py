"""Steps made from a plain function on tensors. The function must not change what it is given."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from ..engine import Span, Step, Workspace
from .casts import finite_peak
from .devices import CPU, call_on

Function = Callable[..., torch.Tensor]


class Chunked(Step):
    """Works value by value. The function sees the same flat range of each input, then each whole input."""

    temporaries = 4

    def __init__(self, function: Function, inputs: Sequence[Step], origin: str, whole: Sequence[Step] = ()) -> None:
        super().__init__(inputs[0].numel, torch.float32, origin, inputs, whole)
        self.function = function

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.copy_(self.function(*given).reshape_as(out))  # a result of another size must fail, not broadcast


class RowWise(Step):
    """Works on whole rows. The function sees a slice of row numbers, those rows of the input, then each whole input."""

    temporaries = 8

    def __init__(
        self,
        function: Function,
        matrix: Step,
        width: int,
        origin: str,
        whole: Sequence[Step] = (),
        device: torch.device = CPU,
    ) -> None:
        super().__init__(matrix.numel, torch.float32, origin, [matrix], whole)
        self.function, self._width, self._device = function, width, device

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        return [(self.inputs[0], start - start % self._width, stop + -stop % self._width)]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        matrix, (first, skipped) = given[0].view(-1, self._width), divmod(start, self._width)
        rows = slice(first, first + len(matrix))
        result = call_on(self._device, partial(self.function, rows), [matrix, *given[1:]], self.origin, work)
        out.copy_(result.reshape(-1)[skipped : skipped + len(out)])


class Blockwise(Step):
    """Each run of `size` results comes from one run of each input. The function sees those as rows, then `whole`."""

    temporaries = 2

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Step],
        blocks: int,
        size: int,
        origin: str,
        dtype: torch.dtype = torch.float32,
        whole: Sequence[Step] = (),
    ) -> None:
        super().__init__(blocks * size, dtype, origin, inputs, whole)
        self.function, self._size = function, size
        self._input_sizes = [step.numel // blocks for step in inputs]

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        first, last = start // self._size, -(-stop // self._size)
        return [(step, first * size, last * size) for step, size in zip(self.inputs, self._input_sizes, strict=True)]

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        runs, whole = self._runs(given)
        out.copy_(self.function(*runs, *whole).reshape(-1)[start % self._size :][: len(out)])

    def _runs(self, given: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], Sequence[torch.Tensor]]:
        runs = [flat.view(-1, size) for flat, size in zip(given, self._input_sizes, strict=False)]
        return runs, given[len(runs) :]


class Scales(Blockwise):
    """`size` fp32 scales for each run. NaN or inf in one would spoil its run unseen, so it stops the job."""

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Step],
        runs: int,
        origin: str,
        whole: Sequence[Step] = (),
        size: int = 1,
    ) -> None:
        super().__init__(function, inputs, runs, size, origin, whole=whole)

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        super().fill(out, start, given, work)
        finite_peak(out, self.origin, work)


class Sectioned(Blockwise):
    """The function sees `count` runs at a time, which stay in the cache, after the first's number and the workspace.

    It asks its inputs for whole multiples of `together` runs.
    """

    def __init__(
        self,
        function: Function,
        inputs: Sequence[Step],
        blocks: int,
        size: int,
        origin: str,
        dtype: torch.dtype,
        count: int,
        together: int = 1,
    ) -> None:
        super().__init__(function, inputs, blocks, size, origin, dtype)
        self.count, self._unit = count, size * together

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        return super().needs(start - start % self._unit, min(stop + -stop % self._unit, self.numel))

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        runs, _ = self._runs(given)
        first, last = start // self._size, -(-(start + len(out)) // self._size)
        first_given = (start - start % self._unit) // self._size
        for at in range(first, last, self.count):
            work.check_stop()
            section = slice(at - first_given, min(at + self.count, last) - first_given)
            results = self.function(at, work, *(it[section] for it in runs)).reshape(-1)
            position = at * self._size - start
            results = results[max(-position, 0) : len(out) - position]
            out[max(position, 0) :][: len(results)].copy_(results)


class Summary(Step):
    """A few fp64 sums over whole tensors. The function gives those of one range of the inputs."""

    is_summary = True
    temporaries = 4

    def __init__(self, function: Function, inputs: Sequence[Step], numel: int, origin: str) -> None:
        super().__init__(numel, torch.float64, origin, inputs)
        self.join = torch.Tensor.add_
        self.function = function

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.add_(self.function(*given).reshape_as(out))


class Whole(Step):
    """Works on whole tensors, which the function sees flat. It makes `copies` temporaries of the largest."""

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
        self.function, self._device = function, device

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.copy_(call_on(self._device, self.function, given, self.origin, work).reshape_as(out))
        if self.dtype == torch.float32:
            finite_peak(out, self.origin, work)
