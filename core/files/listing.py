"""Finding the models in a folder. Apart from indexes, no file is opened."""

import os
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from ..basics.errors import WeightloomError
from ..basics.source_file import SourceFile
from .containers import CONTAINERS, stands_alone
from .shards import Series, is_index, read_index

_EXTENSIONS = tuple(extension for container in CONTAINERS.values() for extension in container.extensions)
# What a trainer leaves beside a model.
_LEFTOVERS = ("training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state", "random_states_", "._")


def is_weights(name: str) -> bool:
    return name.lower().endswith(_EXTENSIONS) or is_index(name)


def find_models(root: Path) -> list[str]:
    """Every model under `root`, as a relative path with `/`. A set of shards is one entry."""
    entries = (
        (folder / name).relative_to(root).as_posix()
        for folder, _, files in walk(root)
        for name in models_among(folder, files)
    )
    return sorted(entries, key=str.casefold)


def models_among(folder: Path, files: Iterable[str]) -> list[str]:
    names = sorted(name for name in files if is_weights(name) and not name.startswith(_LEFTOVERS))
    indexed = {shard for name in names if is_index(name) for shard in _shards_of(folder / name)}
    models: dict[Series | str, list[str]] = {}
    for name in names:
        models.setdefault(Series.of(name) or name, []).append(name)
    return [members[0] for members in models.values() if not indexed.issuperset(members)]


def originals(models: list[str]) -> list[str]:
    """Leave out GGUFs that lie beside another model. They count as its copies, so the folder stands for that one."""
    return [name for name in models if not stands_alone(name)] or models


def walk(root: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like `os.walk`, without hidden folders. It follows links, but enters no folder twice through them."""
    seen: set[str] = set()
    plain = [root]
    linked: list[Path] = []
    while plain or linked:
        folder = plain.pop() if plain else linked.pop(0)  # so that a folder is listed under its own name
        real = os.path.realpath(folder)
        if real in seen:
            continue
        seen.add(real)
        _, subfolders, files = next(os.walk(folder), ("", [], []))
        subfolders = sorted(name for name in subfolders if not name.startswith("."))
        yield folder, subfolders, files
        for name in subfolders:
            (linked if (folder / name).is_symlink() else plain).append(folder / name)


def _shards_of(index: Path) -> frozenset[str]:
    try:
        return _cached_shards(SourceFile.at(index))
    except WeightloomError:  # it stays in the list, and says what is wrong when it is loaded
        return frozenset()


@lru_cache(maxsize=1024)
def _cached_shards(index: SourceFile) -> frozenset[str]:
    return frozenset(read_index(index).values())
