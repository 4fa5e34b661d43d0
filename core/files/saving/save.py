import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile, explained
from ...basics.wording import counted, require_choice, size_text
from ...engine import Progress, estimate_memory
from ...engine.bits import as_bytes
from ...fusion import stream
from ...model.state_dict import StateDict
from ..containers import container_for, read_file
from ..containers.container import Container
from .file_plan import FilePlan, plan_files, shard_limit
from .publish import publish, unfinished_paths
from .staging import clear_leftovers, staged
from .target import IF_EXISTS, SaveTarget, check_space
from .writer import Writer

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
    avoid: Callable[[Path], object] | None = None,
) -> Saved:
    """Write beside the target, flush, check, then rename.

    `embedded` is metadata about this very save. Numbering passes over the paths for which `avoid` is true.
    """
    require_choice("if_exists", if_exists, IF_EXISTS)
    container = container_for(os.fspath(path), format)
    limit = shard_limit(shard_size)
    report = Report()
    if limit is not None and container.stands_alone:
        raise WeightloomError("ComfyUI-GGUF cannot load a GGUF in parts. Leave `shard_size` empty.")
    as_folder = as_folder or limit is not None
    plan = plan_files(state_dict, container, limit, as_folder, quant_layout, embedded or {}, report)
    target = SaveTarget(Path(os.path.abspath(path)), container, plan.sizes, if_exists, avoid or (lambda name: False))
    if dry_run:
        target.check(state_dict.provenance.sources)
        memory = size_text(estimate_memory(plan.outputs, workers))
        report.add("Memory", f"about {memory}, besides Python and its libraries")
        return _saved("Would save", target.path, plan, report)
    folder = target.path.parent
    try:
        clear_leftovers(folder)
        target.check(state_dict.provenance.sources)
        target.check_unused()
        folder.mkdir(parents=True, exist_ok=True)
        check_space(folder, sum(plan.sizes.values()))
        with staged(folder) as staging:
            target.check_length(staging.root)
            paths = unfinished_paths(staging, target)
            _write(plan, container, paths, report, progress or (lambda done, total: None), workers)
            return _saved("Saved", publish(staging, paths, target), plan, report)
    except OSError as error:
        remedy = "Check the drive's free space and permissions, and that the path is not too long."
        raise WeightloomError(
            f"{target.path} could not be written: {explained(error, remedy)} Nothing was replaced."
        ) from None


def _saved(verb: str, target: Path, plan: FilePlan, report: Report) -> Saved:
    nbytes = sum(plan.sizes.values())
    report.rows[:0] = [(verb, str(target)), ("Size", f"{size_text(nbytes)} in {counted(len(plan.outputs), 'tensor')}")]
    return Saved(target, nbytes, report)


def _write(
    plan: FilePlan,
    container: Container[Any],
    paths: Mapping[str, Path],
    report: Report,
    progress: Progress,
    workers: int | None,
) -> None:
    """Write every file of the plan, and check that the weights read back."""
    total = sum(step.nbytes for step in plan.outputs.values())

    def poll() -> None:
        progress(total, total)

    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)  # so that a name which the drive refuses shows before the work
    progress(0, total)
    with Writer() as writer:
        report.extend(_write_weights(plan, container, paths, writer, progress, workers))
        for name, content in plan.others.items():
            _copy(content, paths[name], writer, poll)
        writer.finish(poll)
    for name, (tensors, _) in plan.weights.items():
        poll()
        written = read_file(SourceFile.at(paths[name]))
        expected = {key: (it.encoding, it.shape) for key, it in tensors.items()}
        if {key: (it.encoding, it.shape) for key, it in written.tensors.items()} != expected:
            raise OSError("it does not read back as it was written")
        if container.second_opinion:
            container.second_opinion(paths[name], written)


def _write_weights(
    plan: FilePlan,
    container: Container[Any],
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
        path, offset = places[key]
        data = as_bytes(chunk)
        if container.needs_checksums:
            checksums[key] = zlib.crc32(data, checksums[key])
        writer.write(path, offset + start * chunk.element_size(), data)

    findings = stream(plan.outputs, put, progress, workers)
    for name, (_, placement) in plan.weights.items():
        for offset, data in placement.frame(checksums):
            writer.write(paths[name], offset, memoryview(data))
    return findings.report


def _copy(content: SourceFile | bytes, path: Path, writer: Writer, poll: Callable[[], None]) -> None:
    if isinstance(content, bytes):
        writer.write(path, 0, memoryview(content))
        return
    for offset in range(0, max(content.size, 1), _COPY_BYTES):
        poll()
        writer.write(path, offset, memoryview(content.read(offset, _COPY_BYTES)))
