"""Between real values and codes with scales."""

from collections.abc import Iterator, Sequence

import torch

from ..engine import Step, Workspace
from .casts import finite_peak


class Peak(Step):
    """The largest magnitude in a tensor."""

    is_summary = stops_non_finite = True
    hides_non_finite = False

    def __init__(self, values: Step) -> None:
        super().__init__(1, torch.float32, values.origin, [values])
        self.join = torch.Tensor.clamp_min_

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.clamp_(min=finite_peak(given[0], self.origin, work))


class TensorScale(Step):
    """The one scale that maps the largest magnitude onto `limit`."""

    is_whole = stops_non_finite = True
    hides_non_finite = False

    def __init__(self, values: Step, limit: float, origin: str) -> None:
        super().__init__(1, torch.float32, origin, whole_inputs=[Peak(values)])
        self._limit = limit

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.fill_(float(given[0]) or self._limit).div_(self._limit).clamp_(min=torch.finfo(torch.float32).tiny)


class MultiplyByScales(Step):
    """Codes of `width` columns, times one scale for each tile. A tile may be a row, or the whole tensor."""

    def __init__(self, codes: Step, scales: Step, width: int, tile: tuple[int, int]) -> None:
        super().__init__(codes.numel, torch.float32, codes.origin, [codes], [scales])
        self._width, self._tile = width, tile

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        codes, scales = given
        if scales.numel() == 1:
            torch.mul(codes, scales, out=out)
            return
        grid = scales.view(-1, -(-self._width // self._tile[1]))
        for part, rows, columns in rectangles(start, out.numel(), self._width):
            factors = grid[torch.arange(rows.start, rows.stop) // self._tile[0]]
            if grid.shape[1] > 1:
                factors = factors[:, torch.arange(columns.start, columns.stop) // self._tile[1]]
            torch.mul(codes[part].view(len(factors), -1), factors, out=out[part].view(len(factors), -1))


class Squares(Step):
    """The sum of the squares in each row of a tensor, or with `axis` 1, in each of its input channels."""

    is_summary = True
    temporaries = 3

    def __init__(self, values: Step, shape: tuple[int, ...], axis: int) -> None:
        super().__init__(shape[axis], torch.float64, values.origin, [values])
        self._width, self._axis = values.numel // shape[0], axis

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        for part, rows, columns in rectangles(start, len(given[0]), self._width):
            sums = given[0][part].view(rows.stop - rows.start, -1).double().square_().sum(1 - self._axis)
            if self._axis == 0:
                out[rows] += sums
            else:
                out.index_add_(0, torch.arange(columns.start, columns.stop) // (self._width // len(out)), sums)


def rectangles(start: int, numel: int, width: int) -> Iterator[tuple[slice, slice, slice]]:
    """A flat range of a matrix as at most three rectangles: their part of the chunk, their rows and their columns."""
    done = 0
    while done < numel:
        row, column = divmod(start + done, width)
        columns = min(width - column, numel - done)
        rows = (numel - done) // width if columns == width else 1
        yield slice(done, done + rows * columns), slice(row, row + rows), slice(column, column + columns)
        done += rows * columns
