"""What a recipe or a workflow recorded of its models, held against the files that are here."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ...core import WeightloomError
from ...core.engine import Progress
from .. import catalogue
from ..links import Graph
from ..mentions import Mention, mentions, with_names
from .fingerprints import Fingerprint, sha256

_MOST_METADATA = 2**25  # bytes by which two files of one model may differ


def fingerprints_of(graph: Graph) -> dict[str, Any]:
    """The fingerprint of each model that the graph names and that can be read."""
    found = {}
    for mention in mentions(graph):
        with suppress(WeightloomError):
            if path := mention.path:
                found[mention.typed] = Fingerprint.of(path).as_json()
    return dict(sorted(found.items()))


class Record:
    """`models` has fingerprints of tensors. The first recipes have only `sources`, which has those of files."""

    def __init__(self, document: Any, progress: Progress | None = None) -> None:
        """With `progress`, files whose SHA-256 was recorded are hashed wholly."""
        self.models, self._files = (_entries(document, part) for part in ("models", "sources"))
        self._progress = progress

    def knows(self, name: str) -> bool:
        return name in self.models or bool(self._files_of(name))

    def is_at(self, name: str, path: Path) -> bool:
        """Whether the model at `path` is the one that was recorded as `name`."""
        try:
            here = Fingerprint.of(path)
            if recorded := self.models.get(name):
                is_same = recorded.get("glance") == here.glance and recorded.get("tensors") == here.tensors
            else:
                is_same = all(_alike(it, list(self._files.values())) for it in here.of_files)
                is_same &= any(_alike(it, self._files_of(name)) for it in here.of_files)
            return is_same and self._hashes_agree(here)
        except WeightloomError:
            return False

    def find(self, name: str) -> str | None:
        """The listed name that the model has now. One with its old file name comes first."""
        size = (self.models.get(name) or self._files.get(name, {})).get("size")
        listed = catalogue.model_names(profiles=name.startswith(catalogue.PROFILES)) + list(catalogue.aliases())
        for other in sorted(listed, key=lambda it: PurePosixPath(it).name != PurePosixPath(name).name):
            with suppress(OSError, WeightloomError):
                path = catalogue.locate(other, suggest=False)
                is_near = not isinstance(size, int) or abs(path.stat().st_size - size) <= _MOST_METADATA
                if is_near and self.is_at(name, path):
                    return other
        return None

    def _files_of(self, name: str) -> list[dict[str, Any]]:
        """The recorded files behind a name. An index is not among them, but its shards lie beside it."""
        name = name.replace("\\", "/")
        if name in self._files or not name.endswith(".json"):
            return [self._files[name]] if name in self._files else []
        return [it for shard, it in self._files.items() if shard.startswith(f"{PurePosixPath(name).parent}/")]

    def _hashes_agree(self, here: Fingerprint) -> bool:
        hashed = [it for it in self._files.values() if "sha256" in it]
        if not (hashed and self._progress):
            return True
        for file, sampled in zip(here.files, here.of_files, strict=True):
            wanted = [it["sha256"] for it in _alike(sampled, hashed)]
            if wanted and sha256(file, self._progress) not in wanted:
                return False
        return True


@dataclass(frozen=True)
class Discrepancy:
    """A model that is not here, or is not the recorded one."""

    mention: Mention
    recorded_as: str
    is_missing: bool
    found: str | None  # where the recorded model is, unless the user has picked another

    def warning(self, made: str) -> str:
        original = "the file" if self.recorded_as == self.mention.typed else f"{self.recorded_as}, the file"
        return f"{self.mention.typed} differs from {original} that {made} was made with, so the result will too."


def discrepancies(record: Record, before: Graph, graph: Graph, is_recipe: bool) -> Iterator[Discrepancy]:
    """`before` is the graph as it was opened. In a plain workflow, only a missing model's replacement is checked."""
    earlier, now = mentions(before), mentions(graph)
    for mention in now:
        original = _in_its_place(mention, earlier, now)
        name = original.typed if original and (is_recipe or not original.path) else mention.typed
        is_known, path = record.knows(name), mention.path
        if path is None or (is_known and not record.is_at(name, path)):
            found = record.find(name) if is_known and name == mention.typed else None
            yield Discrepancy(mention, name, path is None, found)


def mended_texts(graph: Graph, found: list[Discrepancy]) -> dict[tuple[str, str], str]:
    """For each input that names a model which was found elsewhere, its text with the new names."""
    names: dict[tuple[str, str], dict[str, str]] = {}
    for it in found:
        if it.found:
            names.setdefault(it.mention.holder, {})[it.mention.typed] = it.found
    return {(node, name): with_names(graph[node]["inputs"][name], new) for (node, name), new in names.items()}


def _in_its_place(mention: Mention, earlier: list[Mention], now: list[Mention]) -> Mention | None:
    """What the same node named before, at the same place in its list."""
    old, new = ([it for it in group if it.reader == mention.reader] for group in (earlier, now))
    if len(old) != len(new) or mention.typed in (it.typed for it in old):
        return None
    return old[new.index(mention)]


def _entries(document: Any, part: str) -> dict[str, dict[str, Any]]:
    entries = document.get(part) if isinstance(document, dict) else None
    return {name: it for name, it in entries.items() if isinstance(it, dict)} if isinstance(entries, dict) else {}


def _alike(sampled: dict[str, Any], recorded: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [it for it in recorded if all(it.get(name) == value for name, value in sampled.items())]
