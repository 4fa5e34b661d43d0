"""Writes chunks into their places, and flushes them to disk while the work goes on."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path
from types import TracebackType

from ...engine.run import POLL_SECONDS

_MOST_OPEN = 16
_FLUSH_AFTER = 32 * 2**20
_MOST_UNFLUSHED = 256 * 2**20  # what a cancel or the last flush may have to wait for


class Writer:
    """Fills empty files from any thread, with only a few of them open at a time."""

    def __init__(self) -> None:
        self._idle: list[FileIO] = []  # each thread borrows a handle of its own, so none waits for another's write
        self._state = threading.Condition()
        self._dirty: set[Path] = set()
        self._unflushed = 0
        self._finishing = self._abandoned = False
        self._error: OSError | None = None
        self._flusher = threading.Thread(target=self._flush, name="weightloom-flush")

    def __enter__(self) -> "Writer":
        self._flusher.start()
        return self

    def write(self, path: Path, offset: int, data: memoryview) -> None:
        size = data.nbytes
        with self._borrowed(path) as file:
            file.seek(offset)
            while data.nbytes:
                data = data[file.write(data) :]
        with self._state:
            self._dirty.add(path)
            self._unflushed += size
            if self._unflushed >= _FLUSH_AFTER:
                self._state.notify_all()
            self._state.wait_for(lambda: self._unflushed <= _MOST_UNFLUSHED or self._error)
        if self._error:
            raise self._error

    def finish(self, poll: Callable[[], None]) -> None:
        """Return once every byte is on disk. `poll` may cancel the wait by raising."""
        with self._state:
            self._finishing = True
            self._state.notify_all()
        while self._flusher.is_alive():
            self._flusher.join(POLL_SECONDS)
            poll()
        if self._error:
            raise self._error

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        with self._state:
            self._finishing = self._abandoned = True
            self._state.notify_all()
        self._flusher.join()
        for file in self._idle:
            file.close()

    @contextmanager
    def _borrowed(self, path: Path) -> Iterator[FileIO]:
        with self._state:
            if file := next((it for it in self._idle if it.name is path), None):
                self._idle.remove(file)
        file = file or FileIO(path, "r+")
        try:
            yield file
        finally:
            with self._state:
                self._idle.append(file)
                if len(self._idle) > _MOST_OPEN:
                    self._idle.pop(0).close()

    def _flush(self) -> None:
        last_round = False
        while not last_round:
            with self._state:
                self._state.wait_for(lambda: self._finishing or self._unflushed >= _FLUSH_AFTER)
                paths, self._dirty = self._dirty, set()
                size, last_round = self._unflushed, self._finishing
            try:
                for path in paths:
                    if not self._abandoned:
                        with FileIO(path, "r+") as file:
                            os.fsync(file.fileno())
            except OSError as error:
                self._error, last_round = error, True
            with self._state:
                self._unflushed -= size
                self._state.notify_all()
