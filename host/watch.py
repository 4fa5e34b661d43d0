"""Noticing that files have changed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from ..core import WeightloomError
from ..core.basics.source_file import SourceFile

Stamp = SourceFile | int | None  # of a file, of a folder, or of nothing


def stamp(path: Path) -> Stamp:
    try:
        return path.stat().st_mtime_ns if path.is_dir() else SourceFile.at(path)
    except (OSError, WeightloomError):
        return None


def digest(stamps: Iterable[Stamp]) -> str:
    """An answer for `IS_CHANGED`. It must hold no path, since ComfyUI stores it in pictures."""
    return hashlib.sha256(repr(list(stamps)).encode(errors="replace")).hexdigest()


class Watch:
    """Tells ComfyUI to run a node again when files that its last runs read or wrote have changed.

    `IS_CHANGED` is asked before a run and must give the same answer after it, so it counts changes.
    """

    def __init__(self, look: Callable[[Any], object] = stamp) -> None:
        self._look = look
        self._stamps: dict[Hashable, dict[Hashable, object]] = defaultdict(dict)
        self._changes: Counter[Hashable] = Counter()

    def record(self, name: Hashable, files: Iterable[Hashable]) -> None:
        """For what a run wrote: that is no change."""
        self._stamps[name] |= {file: self._look(file) for file in files}

    def include(self, name: Hashable, file: Hashable) -> None:
        """For what a run reads: a change since an earlier run still counts."""
        self._stamps[name].setdefault(file, self._look(file))

    def changes(self, name: Hashable) -> str:
        if any(self._look(file) != old for file, old in self._stamps[name].items()):
            self._stamps[name].clear()
            self._changes[name] += 1
        return str(self._changes[name])
