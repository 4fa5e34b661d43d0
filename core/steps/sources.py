"""Steps that bring data in."""

from collections.abc import Sequence

import torch

from ..basics.source_file import SourceFile
from ..engine import Step, Workspace
from ..engine.bits import as_bytes, as_integers


class Source(Step):
    is_source = True
    is_arithmetic = False


class FileRange(Source):
    """Elements that lie in order in a file."""

    def __init__(self, file: SourceFile, offset: int, numel: int, dtype: torch.dtype, origin: str) -> None:
        super().__init__(numel, dtype, origin)
        self.file = file
        self.offset = offset

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        self.file.read_into(work.file(self.file), self.offset + start * self.dtype.itemsize, as_bytes(out))


class InMemory(Source):
    """A flat tensor in RAM. It is only ever copied from, so no consumer can change it."""

    def __init__(self, flat: torch.Tensor, origin: str) -> None:
        super().__init__(flat.numel(), flat.dtype, origin)
        self.flat = flat

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        as_integers(out).copy_(as_integers(self.flat)[start : start + out.numel()])


class Strided(Source):
    """A transposed, sliced or expanded view of some bytes, put into logical order."""

    is_whole = True

    def __init__(
        self, storage: Step, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int], offset: int, origin: str
    ) -> None:
        super().__init__(torch.Size(shape).numel(), dtype, origin, whole_inputs=[storage])
        self._shape, self._stride, self._offset = shape, stride, offset

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        target = as_integers(out).view(self._shape)
        storage = given[0][: len(given[0]) // target.itemsize * target.itemsize].view(target.dtype)
        target.copy_(storage[self._offset :].as_strided(self._shape, self._stride))


class Zeros(Source):
    def __init__(self, numel: int, origin: str, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(numel, dtype, origin)

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        out.zero_()
