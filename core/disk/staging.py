"""A save is made in a hidden folder beside its target, and appears by one rename."""

import os
import secrets
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = ".weightloom-"
_LOCK, _FILES, _REPLACED = "lock", "files", "replaced"
_STARTING_SECONDS = 3600


class Stage:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.files = folder / _FILES

    def publish(self, source: Path, target: Path) -> bool:
        """Move a file or folder into place, unless that name is taken, also by a save running beside this one."""
        if os.path.lexists(target):
            return False
        try:
            if source.is_dir() or not _linked(source, target):
                os.rename(source, target)
        except OSError:
            if os.path.lexists(target):
                return False
            raise
        _flush_folder(target.parent)
        return True

    def replace(self, source: Path, target: Path) -> None:
        """If the target is a link, the link is replaced, and what it led to is untouched."""
        if source.is_dir() and os.path.lexists(target):
            # No portable call swaps two folders. If we die between the renames, the next save undoes the first.
            (self._folder / _REPLACED).mkdir()
            os.rename(target, self._folder / _REPLACED / target.name)
        os.replace(source, target)
        _flush_folder(target.parent)


@contextmanager
def staged(parent: Path) -> Iterator[Stage]:
    folder = parent / f"{_PREFIX}{secrets.token_hex(4)}"
    folder.mkdir()
    try:
        with _locked(folder):
            stage = Stage(folder)
            stage.files.mkdir()
            yield stage
    finally:
        _remove(folder)


def clear_leftovers(parent: Path) -> None:
    """Remove what killed runs left in this folder. A run that still lives holds its lock."""
    for folder in parent.glob(_PREFIX + "*"):
        with suppress(OSError):
            has_started = any((folder / name).exists() for name in (_FILES, _REPLACED))
            if folder.is_symlink() or not (has_started or time.time() - folder.stat().st_mtime > _STARTING_SECONDS):
                continue
            with _locked(folder) as is_abandoned:
                pass
            if is_abandoned:
                _remove(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """SQLite is the standard library's one lock that works on every system and ends with its process."""
    connection = None
    try:
        connection = sqlite3.connect(folder / _LOCK, timeout=0, isolation_level=None)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
        is_ours = True
    except sqlite3.Error:
        is_ours = False
    try:
        yield is_ours
    finally:
        if connection:
            connection.close()


def _remove(folder: Path) -> None:
    for old in (folder / _REPLACED).glob("*"):
        if not os.path.lexists(folder.parent / old.name):
            os.rename(old, folder.parent / old.name)
    shutil.rmtree(folder, ignore_errors=True)


def _linked(source: Path, target: Path) -> bool:
    """A new link fails if the name is taken, where a POSIX rename would overwrite. Not every disk has links."""
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:
        return False
    return True


def _flush_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
