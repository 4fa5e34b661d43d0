from collections.abc import Sequence

import torch

from ..engine import Span, Step, Workspace
from ..engine.bits import as_integers


class Pieces(Step):
    """Ranges of other steps, end to end: a slice, a concatenation of rows, or a swap."""

    is_arithmetic = False

    def __init__(self, pieces: Sequence[Span], origin: str) -> None:
        steps = [step for step, _, _ in pieces]
        super().__init__(sum(stop - start for _, start, stop in pieces), steps[0].dtype, origin, steps)
        self._ranges = [(start, stop) for _, start, stop in pieces]

    def needs(self, start: int, stop: int) -> Sequence[Span]:
        spans, position = [], 0
        for step, (low, high) in zip(self.inputs, self._ranges, strict=True):
            first, last = max(start - position, 0), min(stop - position, high - low)
            if first < last:
                spans.append((step, low + first, low + last))
            position += high - low
        return spans

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        torch.cat([as_integers(piece) for piece in given], out=as_integers(out))


class Transposed(Step):
    is_arithmetic = False
    is_whole = True

    def __init__(self, matrix: Step, rows: int) -> None:
        super().__init__(matrix.numel, matrix.dtype, matrix.origin, whole_inputs=[matrix])
        self._rows = rows

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        as_integers(out).view(-1, self._rows).copy_(as_integers(given[0]).view(self._rows, -1).T)


class Viewed(Step):
    """The same bits as another type of their width."""

    is_arithmetic = False

    def __init__(self, stored: Step, dtype: torch.dtype) -> None:
        super().__init__(stored.numel, dtype, stored.origin, [stored])

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        as_integers(out).copy_(as_integers(given[0]))


def part_of(step: Step, start: int, stop: int) -> Step:
    return step if (start, stop) == (0, step.numel) else Pieces([(step, start, stop)], step.origin)


def halves_swapped(step: Step) -> Step:
    return Pieces([(step, step.numel // 2, step.numel), (step, 0, step.numel // 2)], step.origin)
