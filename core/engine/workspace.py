import threading
from contextlib import ExitStack
from io import FileIO

import torch

from ..basics.source_file import SourceFile
from .figures import Entry, Figure
from .memory import Buffer, ChunkPool

_MOST_OPEN = 16  # by one worker; some systems allow a whole process only 256


class Stopped(Exception):
    """Unwinds a worker after a cancel, or after another worker's error."""


class Workspace:
    """What one worker offers to the steps that it runs."""

    def __init__(self, stop: threading.Event) -> None:
        self.key = ""  # the output in hand, for messages
        self.pool = ChunkPool()
        self._figures: list[tuple[Figure, Entry]] = []
        self._stop = stop
        self._scratch: list[Buffer] = []
        self._files: dict[SourceFile, FileIO] = {}
        self._closers = ExitStack()

    def scratch(self, numel: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Borrow a buffer until `fill` returns."""
        chunk, buffer = self.pool.lend(numel, dtype)
        self._scratch.append(buffer)
        return chunk

    def file(self, source: SourceFile) -> FileIO:
        """Open a source, and keep it open for later jobs: the check at each opening costs more than a small tensor."""
        if source not in self._files:
            if len(self._files) == _MOST_OPEN:
                self.close_files()
            self._files[source] = self._closers.enter_context(source.open())
        return self._files[source]

    def add(self, figure: Figure, *entry: object) -> None:
        """Record an entry of a figure. Those of a step that is computed a second time are dropped."""
        self._figures.append((figure, entry))

    def check_stop(self) -> None:
        if self._stop.is_set():
            raise Stopped

    def end_step(self) -> list[tuple[Figure, Entry]]:
        """Take the scratch buffers back, and return what the step added to figures."""
        while self._scratch:
            self.pool.give_back(self._scratch.pop())
        added, self._figures = self._figures, []
        return added

    def close_files(self) -> None:
        """Close the sources, and raise if one of them has changed."""
        self._files.clear()
        self._closers.close()
