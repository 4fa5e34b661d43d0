import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path


class Watch:
    """Tells ComfyUI to run a node again when files that its last runs read or wrote have changed.

    `IS_CHANGED` is asked before a run and must give the same answer after it, so it counts changes.
    """

    def __init__(self) -> None:
        self._stamps: dict[Hashable, dict[Path, tuple[int, int] | None]] = defaultdict(dict)
        self._changes: Counter[Hashable] = Counter()

    def record(self, name: Hashable, paths: Iterable[Path]) -> None:
        self._stamps[name] |= {path: stamp(path) for path in paths}

    def changes(self, name: Hashable) -> str:
        if any(stamp(path) != old for path, old in self._stamps[name].items()):
            self._stamps[name].clear()
            self._changes[name] += 1
        return str(self._changes[name])


def stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
