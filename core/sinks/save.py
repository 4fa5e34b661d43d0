import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from ..disk.staging import Stage, clear_leftovers, staged
from ..disk.writer import Writer
from ..engine import Progress, estimate_memory, stream
from ..engine.bits import as_bytes
from ..errors import WeightloomError
from ..formats import CONTAINERS, Container, read_file
from ..report import Report
from ..source_file import SourceFile
from ..state_dict import StateDict
from ..wording import counted, require_choice, size_text
from .file_plan import FilePlan, plan_files, shard_limit
from .target import IF_EXISTS, candidates, check_space, check_target, taken

_COPY_BYTES = 2**22


@dataclass(frozen=True)
class Saved:
    path: Path  # the file, or the folder
    nbytes: int
    report: Report


def save(
    state_dict: StateDict,
    path: str | os.PathLike[str],
    shard_size: str = "",
    as_folder: bool = False,
    format: str = "safetensors",
    quant_layout: str = "auto",
    if_exists: str = "number",
    *,
    embedded: Mapping[str, str] | None = None,
    progress: Progress | None = None,
    workers: int | None = None,
    dry_run: bool = False,
) -> Saved:
    """Write beside the target, flush, check, then rename. `embedded` is metadata about this very save."""
    require_choice("format", format, CONTAINERS)
    require_choice("if_exists", if_exists, IF_EXISTS)
    container, limit, report = CONTAINERS[format], shard_limit(shard_size), Report()
    as_folder = as_folder or limit is not None
    plan = plan_files(state_dict, container, limit, as_folder, quant_layout, embedded or {}, report)
    names = candidates(Path(os.path.abspath(path)), container, as_folder)
    target = next(names)
    if dry_run:
        check_target(target, if_exists, plan.sizes.keys(), state_dict.sources)
        while if_exists == "number" and os.path.lexists(target):
            target = next(names)
        report.add("Memory", f"about {size_text(estimate_memory(plan.outputs, workers))}, besides Python and torch")
        return _saved("Would save", target, plan, report)
    try:
        clear_leftovers(target.parent)
        check_target(target, if_exists, plan.sizes.keys(), state_dict.sources)
        target.parent.mkdir(parents=True, exist_ok=True)
        check_space(target.parent, sum(plan.sizes.values()))
        with staged(target.parent) as stage:
            result = _write(plan, container, stage, report, progress or (lambda done, total: None), workers)
            if if_exists == "replace":
                stage.replace(result, target)
            while if_exists != "replace" and not stage.publish(result, target):
                if if_exists == "stop":
                    raise taken(target)
                target = next(names)
    except OSError as error:
        raise WeightloomError(
            f"{target} could not be written: {error.strerror or error}. Nothing was replaced. "
            "Check the drive's free space and permissions, and that no program has the file open."
        ) from None
    return _saved("Saved", target, plan, report)


def _saved(verb: str, target: Path, plan: FilePlan, report: Report) -> Saved:
    nbytes = sum(plan.sizes.values())
    report.rows[:0] = [(verb, str(target)), ("Size", f"{size_text(nbytes)} in {counted(len(plan.outputs), 'tensor')}")]
    return Saved(target, nbytes, report)


def _write(
    plan: FilePlan, container: Container, stage: Stage, report: Report, progress: Progress, workers: int | None
) -> Path:
    """Make and check every file, and return what is to be published. Until then none has a model's name."""
    paths = {name: stage.files / f"{number}.partial" for number, name in enumerate(plan.sizes)}
    total = sum(step.nbytes for step in plan.outputs.values())

    def poll() -> None:
        progress(total, total)

    progress(0, total)
    with Writer() as writer:
        report.extend(_write_weights(plan, container, paths, writer, progress, workers))
        for name, content in plan.others.items():
            _copy(content, paths[name], writer, poll)
        writer.finish(poll)
    for name, (tensors, _) in plan.weights.items():
        poll()
        written = read_file(SourceFile.at(paths[name]))
        if {key: (it.dtype, it.shape) for key, it in written.tensors.items()} != {
            key: (it.dtype, it.shape) for key, it in tensors.items()
        }:
            raise OSError("it does not read back as it was written")
        if container.second_opinion:
            container.second_opinion(paths[name], written)
    if "" in paths:
        return paths[""]
    folder = stage.files / "folder"
    for name in reversed(paths):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        paths[name].rename(folder / name)
    return folder


def _write_weights(
    plan: FilePlan,
    container: Container,
    paths: Mapping[str, Path],
    writer: Writer,
    progress: Progress,
    workers: int | None,
) -> Report:
    places = {
        key: (paths[name], offset) for name, (_, it) in plan.weights.items() for key, offset in it.offsets.items()
    }
    checksums: dict[str, int] = defaultdict(int)

    def put(key: str, start: int, chunk: torch.Tensor) -> None:
        (path, offset), data = places[key], as_bytes(chunk)
        if container.needs_checksums:
            checksums[key] = zlib.crc32(data, checksums[key])
        writer.write(path, offset + start * chunk.element_size(), data)

    findings = stream(plan.outputs, put, progress, workers)
    for name, (_, layout) in plan.weights.items():
        for offset, data in layout.frame(checksums):
            writer.write(paths[name], offset, memoryview(data))
    return findings


def _copy(content: SourceFile | bytes, path: Path, writer: Writer, poll: Callable[[], None]) -> None:
    if isinstance(content, bytes):
        writer.write(path, 0, memoryview(content))
        return
    for offset in range(0, max(content.size, 1), _COPY_BYTES):
        poll()
        writer.write(path, offset, memoryview(content.read(offset, _COPY_BYTES)))
