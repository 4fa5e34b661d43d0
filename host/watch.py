"""Noticing that files have changed."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any

from ..core import WeightloomError
from ..core.basics.source_file import SourceFile

Stamp = SourceFile | int | None  # of a file, of a folder, or of nothing
Look = Callable[[Any], object]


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

    def __init__(self) -> None:
        self._seen: dict[Hashable, dict[Hashable, tuple[Look, object]]] = defaultdict(dict)
        self._changes: Counter[Hashable] = Counter()

    def record(self, name: Hashable, files: Iterable[Path]) -> None:
        """Watch files that a run wrote. Their present state counts as no change."""
        self._seen[name] |= {file: (stamp, stamp(file)) for file in files}

    def include(self, name: Hashable, file: Hashable, look: Look) -> None:
        """Watch a file that a run reads. A change since an earlier run still counts."""
        self._seen[name].setdefault(file, (look, look(file)))

    def changes(self, name: Hashable) -> str:
        if any(look(file) != old for file, (look, old) in self._seen[name].items()):
            self._seen[name].clear()
            self._changes[name] += 1
        return str(self._changes[name])
