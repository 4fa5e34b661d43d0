import errno
import os
import stat
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from .errors import WeightloomError

_SAMPLES, _SAMPLE_BYTES = 16, 4096


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when its header was read. Every later read checks that it still is.

    Copies and archives keep a file's time, and models of one family share a size, so those two are not enough.
    """

    path: Path
    size: int
    modified_ns: int
    samples: int = 0  # a checksum, which shows a file overwritten in place
    swaps: int = 0  # how often another file was moved to this path, however alike the two were
    name: str = field(default="", compare=False)  # what a workflow would call it, if it holds weights

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        with _reading(path):
            status = path.stat()
            if not stat.S_ISREG(status.st_mode):
                raise WeightloomError(f"{path} is not an ordinary file. Pick a model file.")
            try:
                with FileIO(path) as file:
                    return cls._of(path, file)
            except PermissionError:  # a side file may never be read; whatever reads it will say so
                return cls(path, status.st_size, status.st_mtime_ns)

    @classmethod
    def _of(cls, path: Path, file: FileIO) -> "SourceFile":
        status = os.fstat(file.fileno())  # on Windows, `stat` may answer differently
        return cls(path, status.st_size, status.st_mtime_ns, _sample(file, status.st_size), _swaps.count(path, status))

    @contextmanager
    def open(self) -> Iterator[FileIO]:
        with _reading(self.path):
            file = FileIO(self.path)
        with file:
            self.check(file)
            yield file
            self.check(file)

    def read_into(self, file: FileIO, offset: int, out: memoryview) -> None:
        with _reading(self.path):
            file.seek(offset)
            while out.nbytes:
                count = file.readinto(out)
                if not count:
                    raise self._changed()
                out = out[count:]

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """Read up to `count` bytes, or to the end of the file."""
        rest = max(0, self.size - offset)
        data = bytearray(rest if count is None else min(count, rest))
        with self.open() as file:
            self.read_into(file, offset, memoryview(data))
        return bytes(data)

    def check(self, file: FileIO) -> None:
        with _reading(self.path):
            if self._of(self.path, file) != self:
                raise self._changed()

    def _changed(self) -> WeightloomError:
        return WeightloomError(
            f"{self.path} changed after it was loaded. Let whatever is writing it finish, then run again."
        )


def _sample(file: FileIO, size: int) -> int:
    """Checksum evenly spaced pieces of a file and its end. A small file is covered completely."""
    stride = max(_SAMPLE_BYTES, size // _SAMPLES)
    checksum = 0
    for offset in (*range(0, size, stride), max(0, size - _SAMPLE_BYTES)):
        file.seek(offset)
        checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    file.seek(0)
    return checksum


class _Swaps:
    """Counts how often each path was seen to lead to another file than before.

    Another file has both another inode and another ctime. Either alone means nothing: chmod and a new link change the
    ctime, and FAT and network drives make up their inodes.
    """

    def __init__(self) -> None:
        self._last_seen: dict[Path, tuple[int, int, int]] = {}
        self._lock = threading.Lock()

    def count(self, path: Path, status: os.stat_result) -> int:
        with self._lock:
            inode, ctime, count = self._last_seen.get(path, (status.st_ino, status.st_ctime_ns, 0))
            if inode != status.st_ino and ctime != status.st_ctime_ns:
                count += 1
            self._last_seen[path] = status.st_ino, status.st_ctime_ns, count
            return count


_swaps = _Swaps()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        what = "is a link to a file that is gone" if path.is_symlink() else "does not exist"
        raise WeightloomError(f"{path} {what}. Check the name, or download it again.") from None
    except (OSError, ValueError) as error:
        raise WeightloomError(
            f"{path} cannot be read: {explained(error, 'Check its name, permissions and drive.')}"
        ) from None


def explained(error: Exception, remedy: str) -> str:
    """Word an OS error and a remedy for it. Too many open files has a remedy of its own."""
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        remedy = "Restart ComfyUI, or close other programs."
    return f"{getattr(error, 'strerror', None) or error}. {remedy}"
