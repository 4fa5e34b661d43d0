"""A save is made in a hidden folder beside its target, and appears by one rename.

No portable call swaps two folders, so an old folder is first moved into the hidden one. For as long as the new folder
is in there too, the old one is to be put back. Once the new one has left, the old one is to be deleted, and may be
incomplete. So one rename decides both, and a kill cannot fall between them.
"""

import os
import secrets
import shutil
import sqlite3
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from .moves import flush_folder, move_if_free, numbered, patiently

_PREFIX = ".weightloom-"
_LOCK, _FILES, _REPLACED, _KEPT = "lock", "files", "replaced", "kept"
_STARTING_SECONDS = 3600


class StagingFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files = root / _FILES
        self.new_folder = self.files / "folder"

    def replace_file(self, source: Path, target: Path) -> None:
        """Move a file over the target. If that is a link, the link is replaced and what it led to is untouched."""
        patiently(os.replace, source, target)
        flush_folder(target.parent)

    def replace_folder(self, target: Path, check: Callable[[Path], None]) -> None:
        """Swap the new folder in for the target. `check` raises if the folder that it is given may not be deleted."""
        attempts = count()
        while not move_if_free(self.new_folder, target):  # a save beside this one may take the name again
            aside = self.root / f"{_REPLACED}-{next(attempts):04}" / target.name
            aside.parent.mkdir()
            with suppress(FileNotFoundError):
                check(target)
                patiently(os.rename, target, aside)
                check(aside)  # only now can nothing more arrive

    def old_folders(self) -> list[Path]:
        """The folders that were moved aside, the latest first."""
        return sorted(self.root.glob(f"{_REPLACED}*/*"), reverse=True)

    def put_back(self) -> None:
        for old in self.old_folders():
            for name in numbered(self.root.parent, old.name):
                if move_if_free(old, name):
                    break

    def keep(self) -> None:
        """Protect this folder from clearing until the user has taken the result out."""
        (self.root / _KEPT).touch()

    def empty(self) -> bool:
        """Delete the models, unless one is kept. Raises, and deletes nothing, if an old folder cannot be put back."""
        is_kept = (self.root / _KEPT).exists()
        if is_kept or self.new_folder.exists():
            self.put_back()
        if is_kept and self.files.exists() and any(self.files.iterdir()):
            return False
        for folder in (*self.root.glob(f"{_REPLACED}*"), self.files):
            _delete(folder)
        return True


@contextmanager
def staged(parent: Path) -> Iterator[StagingFolder]:
    staging = StagingFolder(parent / f"{_PREFIX}{secrets.token_hex(4)}")
    staging.root.mkdir()
    lock = _lock(staging)
    try:
        staging.files.mkdir()
        yield staging
    finally:
        _clear(staging, lock)


def clear_leftovers(parent: Path) -> None:
    """Remove what killed runs left in this folder. A run that still lives holds its lock."""
    for root in parent.glob(_PREFIX + "*"):
        with suppress(OSError):
            staging = StagingFolder(root)
            has_started = staging.files.exists() or staging.old_folders()
            if root.is_symlink() or not (has_started or time.time() - root.stat().st_mtime > _STARTING_SECONDS):
                continue
            if lock := _lock(staging):
                _clear(staging, lock)


def _lock(staging: StagingFolder) -> sqlite3.Connection | None:
    """Lock a staging folder, or return None. SQLite is the stdlib's one portable lock that ends with its process."""
    connection = None
    try:
        connection = sqlite3.connect(staging.root / _LOCK, timeout=0, isolation_level=None)
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        if connection:
            connection.close()
        return None
    return connection


def _clear(staging: StagingFolder, lock: sqlite3.Connection | None) -> None:
    """Empty and delete a staging folder. What fails now is left to the next save."""
    with suppress(OSError):
        try:
            is_empty = staging.empty()
        finally:
            if lock:
                lock.close()
        if is_empty:
            _delete(staging.root)


def _delete(folder: Path) -> None:
    def attempt() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        if os.path.lexists(folder):  # another save may have the lock open, to see whether this one lives
            _make_writable(folder)
            raise PermissionError

    patiently(attempt)


def _make_writable(folder: Path) -> None:
    """Clear read-only flags, since Windows does not delete such files."""
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                if not path.is_symlink():
                    path.chmod(path.stat().st_mode | stat.S_IWRITE)
