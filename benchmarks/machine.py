"""What Linux tells of a process's memory and processor time."""

import mmap
import os
import re
import threading
from pathlib import Path

_POLL_SECONDS = 0.01


def wake_free_memory(nbytes: int = 2**32) -> None:
    """A virtual machine gives idle pages back to its host, and whoever touches them next is several times slower."""
    with mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def reset_peak_memory(process: int | str = "self") -> int:
    Path(f"/proc/{process}/clear_refs").write_text("5")
    return peak_memory(process)


def peak_memory(process: int | str = "self") -> int:
    """Exact, but it counts mapped files."""
    return _status(process, "VmHWM")


def processor_seconds(process: int) -> float:
    user, system = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


class AnonymousMemory:
    """Samples what a process holds that no file backs. Mapped pages are left out: the system can drop them."""

    def __init__(self, process: int) -> None:
        self._process, self._ended = process, threading.Event()
        self._idle, self.rise = _status(process, "RssAnon"), 0
        self._watcher = threading.Thread(target=self._watch)

    def __enter__(self) -> "AnonymousMemory":
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._ended.set()
        self._watcher.join()

    def now(self) -> int:
        return _status(self._process, "RssAnon") - self._idle

    def _watch(self) -> None:
        while not self._ended.wait(_POLL_SECONDS):
            self.rise = max(self.rise, self.now())


def _status(process: int | str, field: str) -> int:
    """Zero for a process that has ended, and has not been waited for."""
    found = re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())
    return 1024 * int(found[1]) if found else 0
