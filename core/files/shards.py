"""Sets of shards: their names, their index, and reading them as one model."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.json_text import json_file, parse_object
from ..basics.source_file import SourceFile
from ..basics.wording import counted, some
from .containers import read_file
from .containers.container import Contents
from .paths import relative_parts

_NUMBERED = re.compile(r"(.*[-_.])([0-9]{1,6})(-of-([0-9]{1,6})(?![0-9]).*)", re.DOTALL)
_INDEX = re.compile(r"\.(safetensors|bin|pt|pth)(\.\w+)?\.index(\.\w+)?\.json$", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    """Files named like `model-00002-of-00006.safetensors`."""

    before: str
    digits: int
    after: str
    count: int

    @classmethod
    def of(cls, name: str) -> "Series | None":
        match = _NUMBERED.fullmatch(name)
        if not match:
            return None
        digits = len(match[2]) if match[2].startswith("0") or match[4].startswith("0") else 1
        return cls(match[1], digits, match[3], int(match[4]))

    def names(self, folder: Path) -> list[str]:
        """Every shard that the set should have. A few sets count from 0, and then may or may not reach `count`."""
        limits.enforce(self.count, limits.SHARDS, "shards", folder / self._name(1))
        first = 0 if os.path.lexists(folder / self._name(0)) else 1
        last = self.count if first or os.path.lexists(folder / self._name(self.count)) else self.count - 1
        return [self._name(number) for number in range(first, last + 1)]

    def _name(self, number: int) -> str:
        return f"{self.before}{number:0{self.digits}}{self.after}"


def is_index(name: str) -> bool:
    return bool(_INDEX.search(name))


def stem_of(name: str) -> str:
    """A model's name without shard number, variant or extension: `model` for `model.fp16-00001-of-00003.bin`."""
    series = Series.of(name)
    stem = series.before[:-1] if series else _INDEX.sub("", name) if is_index(name) else name.rpartition(".")[0]
    return re.sub(r"\.(fp16|bf16|fp32|non_ema|ema)$", "", stem) or "model"


def read_index(file: SourceFile) -> dict[str, str]:
    """The shard of each key. The names cannot leave the index's folder, though a link there may."""
    limits.enforce(file.size, limits.JSON_BYTES, "bytes of JSON", file.path)
    listed = parse_object(file.read(), file.path).get("weight_map")
    if not isinstance(listed, dict) or not listed or not all(isinstance(name, str) for name in listed.values()):
        raise WeightloomError(f"{file.path} has no `weight_map` of keys and file names. Pick the first shard instead.")
    limits.enforce(len(listed), limits.TENSORS, "tensors", file.path)
    names = set(listed.values())
    limits.enforce(len(names), limits.SHARDS, "shards", file.path)
    limits.enforce(max(map(len, names)), limits.KEY_LENGTH, "characters in a shard's name", file.path)
    safe = {name: "/".join(relative_parts(name, f"A shard in {file.path}", "its folder")) for name in names}
    return {key: safe[name] for key, name in listed.items()}


def write_index(shard_of: Mapping[str, str], nbytes: int) -> bytes:
    return json_file({"metadata": {"total_size": nbytes}, "weight_map": dict(sorted(shard_of.items()))})


@dataclass(frozen=True)
class ShardSet:
    entry: SourceFile
    index: Mapping[str, str]  # empty if it has none
    shards: Mapping[str, SourceFile]


def find_set(path: Path) -> ShardSet:
    """The files of the model that an index, any one shard or a single file stands for."""
    entry = SourceFile.at(path)
    index = read_index(entry) if is_index(path.name) else {}
    series = Series.of(path.name)
    names = sorted(set(index.values())) or (series.names(path.parent) if series else []) or [path.name]
    _require_complete(path, names)
    return ShardSet(entry, index, {name: SourceFile.at(path.parent / name) for name in names})


def read_set(files: ShardSet) -> Contents[Any]:
    path, index = files.entry.path, files.index
    whole: Contents[Any] = Contents({}, "")
    found_in: dict[str, str] = {}
    for name, file in files.shards.items():
        shard = read_file(file)
        for key, tensor in shard.tensors.items():
            if key in found_in and index.get(key) not in (name, found_in[key]):
                raise WeightloomError(
                    f"{key} is in both {found_in[key]} and {name}, in {path.parent}. "
                    "They are not shards of one model: move the stray file away."
                )
            if key not in found_in or index[key] == name:
                whole.tensors[key], found_in[key] = tensor, name
        limits.enforce(len(found_in), limits.TENSORS, "tensors", path)
        whole.container = shard.container
        whole.metadata |= {name: text for name, text in shard.metadata.items() if name not in whole.metadata}
        whole.report.rows += shard.report.rows
        whole.report.warnings += shard.report.warnings
    whole.report.rows = list(dict.fromkeys(whole.report.rows))
    if index:
        _compare(path, index, found_in, whole)
    return whole


def _require_complete(path: Path, names: list[str]) -> None:
    folder = path.parent
    expected = dict.fromkeys(names)
    for series in {Series.of(name) for name in names}:
        expected |= dict.fromkeys(series.names(folder) if series else ())
        limits.enforce(len(expected), limits.SHARDS, "shards", path)
    if missing := [name for name in expected if not os.path.lexists(folder / name)]:
        others = Counter(Series.of(name) for name in os.listdir(folder) if name not in expected)
        sets = [series.names(folder) for series, files in others.items() if series and series.count <= files]
        complete = sorted(names[0] for names in sets if names and all((folder / name).exists() for name in names))
        remedy = f" The folder has a complete set from another sharding: to use it, pick {some(complete)}."
        raise WeightloomError(
            f"{path} needs {counted(len(expected), 'shard')}, and lacks {some(missing)}. "
            f"Download what is missing into that folder.{remedy if complete else ''}"
        )
    if unlisted := list(expected)[len(names) :]:
        raise WeightloomError(f"{path} leaves out {some(unlisted)}. Pick the first shard instead of the index.")


def _compare(path: Path, index: Mapping[str, str], found_in: Mapping[str, str], whole: Contents[Any]) -> None:
    if lost := [f"{key} ({name})" for key, name in index.items() if key not in found_in]:
        raise WeightloomError(
            f"{path} lists tensors that are in none of its shards: {some(lost)}. "
            "The index and the shards are from different releases: download the folder again."
        )
    if unlisted := [key for key in found_in if key not in index]:
        whole.report.warn(f"{path.name} does not list {some(unlisted)}. They are in its shards, and were loaded.")
    if moved := [key for key, name in index.items() if found_in[key] != name]:
        whole.report.warn(f"{path.name} names the wrong shard for {some(moved)}. They were read where they are.")
