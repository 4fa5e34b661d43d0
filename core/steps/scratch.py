import tempfile
import threading
import weakref
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch

from ..basics.errors import WeightloomError
from ..basics.source_file import explained
from ..engine import Workspace
from ..engine.bits import as_bytes
from .sources import Source


class Scratch:
    """Tensors that wait on disk, in a file with no name. It goes with the last step that reads it."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder or tempfile.gettempdir()
        self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._lock = threading.Lock()
        self._end = 0
        self._places: dict[Hashable, tuple[int, int]] = {}  # offset and room
        self._likes: dict[Hashable, torch.Tensor] = {}
        weakref.finalize(self, self._file.close)

    def put(self, name: Hashable, tensor: torch.Tensor) -> None:
        if tensor.nbytes > self._places.get(name, (0, 0))[1]:
            self._places[name], self._end = (self._end, tensor.nbytes), self._end + tensor.nbytes
        self._likes[name] = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        try:
            with self._lock:
                self._file.seek(self._places[name][0])
                self._file.write(as_bytes(tensor.cpu().contiguous().view(-1)))
                self._file.flush()
        except OSError as error:
            raise WeightloomError(
                f"{self._folder} cannot be written: {explained(error, 'Make room on that drive.')}"
            ) from None

    def get(self, name: Hashable) -> torch.Tensor:
        tensor = torch.empty_like(self._likes[name], device="cpu")
        self.read_into(name, 0, tensor.view(-1))
        return tensor

    def read_into(self, name: Hashable, start: int, out: torch.Tensor) -> None:
        with self._lock:
            self._file.seek(self._places[name][0] + start * out.element_size())
            self._file.readinto(as_bytes(out))

    def step(self, name: Hashable, origin: str) -> Source:
        return _Waiting(self, name, self._likes[name], origin)


class _Waiting(Source):
    def __init__(self, scratch: Scratch, name: Hashable, like: torch.Tensor, origin: str) -> None:
        super().__init__(like.numel(), like.dtype, origin)
        self._scratch, self._name = scratch, name

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        self._scratch.read_into(self._name, start, out)
