import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from .errors import WeightloomError


@dataclass(frozen=True)
class SourceFile:
    """A file as it was when its header was read. Every later read checks that it still is."""

    path: Path
    size: int
    modified_ns: int
    name: str = field(default="", compare=False)  # of a file with weights, as a workflow would name it

    @classmethod
    def at(cls, path: Path) -> "SourceFile":
        with _reading(path):
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise WeightloomError(f"{path} is not an ordinary file. Pick a model file.")
        return cls(path, status.st_size, status.st_mtime_ns)

    @contextmanager
    def open(self) -> Iterator[FileIO]:
        with _reading(self.path):
            file = FileIO(self.path)
        with file:
            self._check(file)
            yield file
            self._check(file)

    def read_into(self, file: FileIO, offset: int, out: memoryview) -> None:
        with _reading(self.path):
            file.seek(offset)
            while out.nbytes:
                count = file.readinto(out)
                if not count:
                    raise self._changed()
                out = out[count:]

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """At most `count` bytes: fewer at the end of the file."""
        rest = max(0, self.size - offset)
        data = bytearray(rest if count is None else min(count, rest))
        with self.open() as file:
            self.read_into(file, offset, memoryview(data))
        return bytes(data)

    def _check(self, file: FileIO) -> None:
        status = os.fstat(file.fileno())
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise self._changed()

    def _changed(self) -> WeightloomError:
        return WeightloomError(
            f"{self.path} changed after it was loaded. Let whatever is writing it finish, then run again."
        )


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        what = "is a link to a file that is gone" if path.is_symlink() else "does not exist"
        raise WeightloomError(f"{path} {what}. Check the name, or download it again.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise WeightloomError(f"{path} cannot be read: {cause}. Check its name, permissions and drive.") from None
