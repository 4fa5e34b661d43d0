"""Renames that overwrite nothing, and that outwait a virus scanner."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

_WAITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 1, 2)  # seconds


def patiently(action: Callable[..., object], *paths: Path) -> None:
    """Retry a move or a deletion. Windows refuses both on an open file, and scanners briefly open every new one."""
    for seconds in _WAITS:
        try:
            action(*paths)
            return
        except PermissionError:
            time.sleep(seconds)
    action(*paths)


def move_if_free(source: Path, target: Path) -> bool:
    """Move a file or folder into place, unless that name is taken, also by a save running beside this one."""
    try:
        patiently(_move, source, target)
    except FileExistsError:
        return False
    flush_folder(target.parent)
    return True


def numbered(folder: Path, stem: str, extension: str = "") -> Iterator[Path]:
    """Generate the paths `stem`, `stem_2`, `stem_3`, and so on."""
    return (folder / f"{stem}{f'_{number}' if number > 1 else ''}{extension}" for number in count(1))


def flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _move(source: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise FileExistsError
    try:
        if source.is_symlink() or source.is_dir() or not _linked(source, target):
            os.rename(source, target)
    except OSError as error:
        if error.errno == errno.ENOTEMPTY or os.path.lexists(target):
            raise FileExistsError from None
        raise


def _linked(source: Path, target: Path) -> bool:
    """Try a hard link, which fails on a taken name where a POSIX rename overwrites. False if the disk has none."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True
