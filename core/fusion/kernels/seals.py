"""A checksum beside each file of numba's cache. numba runs what it finds there unchecked, so damage would crash it."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def remove_damaged(files: Iterable[Path]) -> None:
    """Delete the files whose checksum is wrong or missing. numba then compiles them again."""
    for file in files:
        try:
            is_sound = _seal_of(file).read_bytes() == _checksum(file)
        except OSError:
            is_sound = False
        if not is_sound:
            file.unlink(missing_ok=True)


def seal(files: Iterable[Path]) -> None:
    for file in files:
        with suppress(OSError):  # then it is compiled again next time
            _seal_of(file).write_bytes(_checksum(file))


def _seal_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.crc")


def _checksum(file: Path) -> bytes:
    return b"%08x" % zlib.crc32(file.read_bytes())
