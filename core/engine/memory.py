"""Reusable buffers. Touching fresh pages costs more than the arithmetic."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from ..basics.errors import WeightloomError
from ..basics.wording import size_text
from .step import CHUNK

HELD_BUDGET = 384 * 2**20
MOST_HELD = HELD_BUDGET // 3  # by one job, where it has the choice
_UNIT = 4 * CHUNK
_MOST_VIEWS = 64
_MOMENT = 0.001  # seconds
_NOTHING = torch.empty(0, dtype=torch.uint8, device="cpu")


def allocate(numel: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    try:
        return torch.empty(numel, dtype=dtype, device="cpu")
    except (RuntimeError, MemoryError):
        nbytes = numel * dtype.itemsize
        raise WeightloomError(
            f"Out of memory while asking for {size_text(nbytes)}. Close other programs, or select fewer tensors."
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    """torch has no exception class for a failed CPU allocation, so this goes by the message."""
    words = ("DefaultCPUAllocator", "bad_alloc", "bad allocation", "out of memory")
    return isinstance(error, MemoryError) or any(word in str(error) for word in words)


class Buffer:
    """Memory for one chunk. It caches its views, since every torch call, however small, releases the GIL."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._bytes = allocate(nbytes)
        self._views: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def view(self, numel: int, dtype: torch.dtype) -> torch.Tensor:
        if (numel, dtype) not in self._views:
            if len(self._views) == _MOST_VIEWS:
                self._views.clear()
            self._views[numel, dtype] = self._bytes.view(dtype)[:numel]
        return self._views[numel, dtype]


class ChunkPool:
    """One worker's chunk buffers. The last one returned is the next one lent, while it is still in cache."""

    def __init__(self) -> None:
        self._free: dict[int, list[Buffer]] = defaultdict(list)

    def lend(self, numel: int, dtype: torch.dtype) -> tuple[torch.Tensor, Buffer]:
        """Return a chunk, and the buffer to give back when done with it."""
        size = max(1, -(-numel * dtype.itemsize // _UNIT)) * _UNIT
        free = self._free[size]
        buffer = free.pop() if free else Buffer(size)
        return buffer.view(numel, dtype), buffer

    def give_back(self, buffer: Buffer) -> None:
        self._free[buffer.nbytes].append(buffer)


class Budget:
    """Lends the workers memory for held results, up to a limit. A job that is larger than the limit runs alone."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lent = 0
        self._idle: list[torch.Tensor] = []
        self._lock = threading.Lock()
        self._queue = threading.Lock()  # held by the job that is next: small jobs cannot starve a large one

    @contextmanager
    def block(self, nbytes: int, meanwhile: Callable[[], None]) -> Iterator[torch.Tensor]:
        """`meanwhile` is called again and again, for as long as there is no room."""
        if nbytes == 0:
            yield _NOTHING
            return
        while not self._queue.acquire(timeout=_MOMENT):
            meanwhile()
        try:
            while self._lent and self._lent + nbytes > self._limit:
                meanwhile()
            with self._lock:
                block = self._take(nbytes)
                self._lent += block.numel()
        finally:
            self._queue.release()
        try:
            yield block
        finally:
            with self._lock:
                self._lent -= block.numel()
                self._idle.append(block)

    def _take(self, nbytes: int) -> torch.Tensor:
        self._idle.sort(key=torch.Tensor.numel)
        for index in range(len(self._idle)):
            if nbytes <= self._idle[index].numel() <= max(nbytes, self._limit):
                return self._idle.pop(index)
        self._idle.clear()
        return allocate(nbytes)
