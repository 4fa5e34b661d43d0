"""One pass over a tensor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from .step import CHUNK, Span, Step

Program = list[tuple[Span, Sequence[Span]]]  # each range to compute, and those that it is made from
_WIDEST = 2 * CHUNK


@dataclass(eq=False)
class Stage:
    """Results of one length that are made side by side, chunk by chunk."""

    results: list[Step]
    steps: list[Step] = field(default_factory=list)  # those that it computes, inputs first

    @property
    def length(self) -> int:
        return self.results[0].length if self.results[0] in self.steps[-1:] else self.results[0].numel

    @cached_property
    def stride(self) -> int:
        """A chunk, or less where each result comes from many values, as a row's scale does."""
        if any(step.is_whole for step in self.steps):
            return max(self.length, 1)
        stride = CHUNK
        if any(step.numel > _WIDEST for step in self.steps):
            while stride > 1 and self._widest(stride) > max(_WIDEST, 2 * self._widest(1)):
                stride //= 2
        return stride

    def trace(self, start: int, stop: int) -> tuple[Program, dict[Span, int]]:
        """Work back from the results: each range to compute, once and inputs first, and how many read it."""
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
        """Roughly the most that one of its ranges keeps in use, besides what is held."""
        program, readers = self.trace(0, min(self.stride, self.length))
        alive: dict[Span, int] = {}
        most = 0
        for span, needs in program if self.length else ():
            step, low, high = span
            if not step.is_whole:
                alive[span] = (high - low) * step.dtype.itemsize * (not step.is_summary)
                widest = max(stop - start for _, start, stop in (span, *needs))
                most = max(most, sum(alive.values()) + 4 * widest * step.temporaries * step.is_arithmetic)
            for need in needs:
                readers[need] -= 1
                if not readers[need]:
                    alive.pop(need, None)
        return most

    def _widest(self, stride: int) -> int:
        return max(stop - start for _, start, stop in self.trace(0, min(stride, self.length))[1])
