"""A save with its files and its target settled, and nothing written yet."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import counted, require_choice, size_text
from ...model.state_dict import StateDict
from ..containers import container_for
from ..containers.container import Container
from .file_plan import FilePlan, plan_files, shard_limit
from .target import IF_EXISTS, SaveTarget


@dataclass(frozen=True)
class Saved:
    path: Path  # the file, or the folder
    nbytes: int
    report: Report


@dataclass(frozen=True)
class PlannedSave:
    files: FilePlan
    container: Container[Any]
    target: SaveTarget
    sources: frozenset[SourceFile]
    report: Report

    def result(self, verb: str, path: Path) -> Saved:
        nbytes, tensors = sum(self.files.sizes.values()), counted(len(self.files.outputs), "tensor")
        self.report.rows[:0] = [(verb, str(path)), ("Size", f"{size_text(nbytes)} in {tensors}")]
        return Saved(path, nbytes, self.report)


def plan_save(
    state_dict: StateDict,
    path: str | os.PathLike[str],
    shard_size: str,
    as_folder: bool,
    format: str,
    quant_layout: str,
    if_exists: str,
    embedded: Mapping[str, str] | None,
    avoid: Callable[[Path], object] | None,
) -> PlannedSave:
    require_choice("if_exists", if_exists, IF_EXISTS)
    container = container_for(os.fspath(path), format)
    limit = shard_limit(shard_size)
    report = Report()
    if limit is not None and container.stands_alone:
        raise WeightloomError("ComfyUI-GGUF cannot load a GGUF in parts. Leave `shard_size` empty.")
    as_folder = as_folder or limit is not None
    files = plan_files(state_dict, container, limit, as_folder, quant_layout, embedded or {}, report)
    target = SaveTarget(Path(os.path.abspath(path)), container, files.sizes, if_exists, avoid or (lambda name: False))
    return PlannedSave(files, container, target, state_dict.provenance.sources, report)
