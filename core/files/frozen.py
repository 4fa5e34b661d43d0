"""Keeping a mapped source as it was. A mapping shows every later write to its file, and faults if that is cut short.

Windows can refuse writers. Linux can hold one back while we move the mapping onto a copy. Elsewhere nothing is mapped.
"""

import ctypes
import mmap
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

from ..basics.source_file import SourceFile
from ..basics.wording import size_text

Release = Callable[[], None]
OnLoss = Callable[[str], None]  # it gets the cause, and must stop all use of the tensors, which then become zeros

_POLL_SECONDS = 0.05
_COPY_BYTES = 2**26
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_SHARE_OF_PATIENCE = 0.9  # of the time for which the system holds a writer back


@dataclass(frozen=True)
class MappedRange:
    """Where a whole file lies in memory."""

    address: int
    is_writable: bool  # copy on write
    reader: int | None = None  # a descriptor through which its user also reads the file


def open_frozen(source: SourceFile) -> FileIO | None:
    """Open a file so that no program can change it unnoticed. None if the system cannot promise that."""
    try:
        return _open_without_writers(source.path)
    except OSError:  # such as a network drive, another user's file, or one that is open for writing
        return None


if sys.platform == "win32":
    import _winapi
    import msvcrt

    _SHARE_READ_AND_DELETE = 1 | 4

    def _open_without_writers(path: Path) -> FileIO:
        handle = _winapi.CreateFile(
            str(path), _winapi.GENERIC_READ, _SHARE_READ_AND_DELETE, 0, _winapi.OPEN_EXISTING, 0, 0
        )
        return FileIO(msvcrt.open_osfhandle(handle, os.O_RDONLY))

    def keep_frozen(file: FileIO, source: SourceFile, mapped: MappedRange, folder: Path, lost: OnLoss) -> Release:
        return file.close

elif sys.platform == "linux":
    import fcntl

    def _open_without_writers(path: Path) -> FileIO:
        """Open with a read lease, so that a writer must wait for us, for 45 seconds by default."""
        file = FileIO(path)
        try:
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # ignored by default, where SIGIO would kill us
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError:
            file.close()
            raise
        return file

    def keep_frozen(file: FileIO, source: SourceFile, mapped: MappedRange, folder: Path, lost: OnLoss) -> Release:
        """Watch the lease in a thread. Call the returned function to stop it, before the file is unmapped."""
        ended, moving = threading.Event(), threading.RLock()

        def move_to_a_copy(deadline: float) -> None:
            folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(folder).free) < source.size:
                raise OSError(f"a copy needs {size_text(source.size)}, and {folder} has {size_text(free)} free")
            with tempfile.TemporaryFile(dir=folder) as copy:
                file.seek(0)
                while not ended.is_set():
                    is_whole = not os.sendfile(copy.fileno(), file.fileno(), None, _COPY_BYTES)
                    if time.monotonic() > deadline:
                        raise OSError(f"its {size_text(source.size)} could not be copied in time")
                    if is_whole:
                        return move(copy.fileno())

        def move(copy: int | None) -> None:
            with moving:
                if not ended.is_set():
                    _move(mapped, source.size, copy)

        def watch() -> None:
            try:
                undisturbed = time.monotonic()
                while not ended.wait(_POLL_SECONDS):
                    now = time.monotonic()
                    if fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_RDLCK:
                        return move_to_a_copy(undisturbed + _SHARE_OF_PATIENCE * _patience())
                    undisturbed = now
            except OSError as error:
                lost(f"Another program is writing to {source.path}, and its loaded model cannot be kept: {error}.")
                move(None)
            finally:
                with file, suppress(OSError):  # the mapping may share the descriptor, and so keep the lease
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

        def end() -> None:
            with moving:
                ended.set()

        threading.Thread(target=watch, name="weightloom-lease", daemon=True).start()
        return end

    def _patience() -> int:
        """The seconds for which the system holds a writer back."""
        return int(Path("/proc/sys/fs/lease-break-time").read_text())

    def _move(mapped: MappedRange, size: int, copy: int | None) -> None:
        """Map the copy at the same addresses. With no copy, map zeros: reading a truncated file would crash us."""
        flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE | (mmap.MAP_ANONYMOUS if copy is None else 0)
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if mapped.is_writable else 0)
        remap = ctypes.CDLL(None, use_errno=True).mmap
        remap.restype = ctypes.c_void_p
        remap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
        if remap(mapped.address, size, protection, flags, -1 if copy is None else copy, 0) != mapped.address:
            raise OSError(ctypes.get_errno(), "its copy cannot be mapped")
        if mapped.reader is not None and copy is not None:
            os.dup2(copy, mapped.reader, inheritable=False)

else:

    def _open_without_writers(path: Path) -> FileIO:
        raise OSError("this system cannot keep writers out")

    def keep_frozen(file: FileIO, source: SourceFile, mapped: MappedRange, folder: Path, lost: OnLoss) -> Release:
        return file.close
