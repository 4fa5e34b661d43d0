"""One pass over a tensor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .step import CHUNK, Span, Step

Program = list[tuple[Span, Sequence[Span]]]  # each range to compute, with the input ranges that it needs
_WIDEST = 2 * CHUNK


@dataclass(eq=False)
class Stage:
    """One pass of a job, which computes results of the same length side by side, chunk by chunk."""

    results: list[Step]
    steps: list[Step] = field(default_factory=list)  # all the steps to compute, inputs first

    @property
    def length(self) -> int:
        return self.results[0].length if self.results[0] in self.steps[-1:] else self.results[0].numel

    @cached_property
    def stride(self) -> int:
        """The elements to compute at a time: a chunk, or fewer where each comes from many, as a row's scale does."""
        if any(step.is_whole for step in self.steps):
            return max(self.length, 1)
        stride = CHUNK
        if any(step.numel > _WIDEST for step in self.steps):
            while stride > 1 and self._widest(stride) > max(_WIDEST, 2 * self._widest(1)):
                stride //= 2
        return stride

    @property
    def ranges(self) -> int:
        return -(-self.length // self.stride)

    def trace(self, start: int, stop: int) -> tuple[Program, dict[Span, int]]:
        """List the ranges to compute for a range of the results, inputs first, and count the readers of each."""
        readers: dict[Span, int] = {}
        asked: dict[Step, list[Span]] = defaultdict(list)

        def ask(spans: Sequence[Span]) -> None:
            for span in spans:
                if span not in readers:
                    readers[span] = 0
                    asked[span[0]].append(span)
                readers[span] += 1

        ask([(step, start, stop) for step in self.results])
        program = []
        for step in reversed(self.steps):
            for span in asked[step]:
                needs = step.needs(span[1], span[2])
                program.append((span, needs))
                ask(needs)
        return program[::-1], readers

    def chunk_bytes(self) -> int:
        """Estimate the peak memory of computing one stride, besides the held results."""
        if not self.length:
            return 0
        program, readers = self.trace(0, min(self.stride, self.length))
        alive: dict[Span, int] = {}
        most = 0
        for span, needs in program:
            step, low, high = span
            if not step.is_whole:
                alive[span] = 0 if step.is_summary else (high - low) * step.dtype.itemsize
                widest = max(stop - start for _, start, stop in (span, *needs))
                temporary = 4 * widest * step.temporaries if step.is_arithmetic else 0
                most = max(most, sum(alive.values()) + temporary)
            for need in needs:
                readers[need] -= 1
                if not readers[need]:
                    alive.pop(need, None)
        return most

    def _widest(self, stride: int) -> int:
        return max(stop - start for _, start, stop in self.trace(0, min(stride, self.length))[1])
