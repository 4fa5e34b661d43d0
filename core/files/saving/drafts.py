"""Writing saves beside their targets, several in one run if they share their sources."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path

import torch

from ...basics.errors import WeightloomError
from ...basics.source_file import SourceFile, explained
from ...engine import Progress
from ...engine.bits import as_bytes
from ...fusion import stream_together
from ..containers import read_file
from .planned import PlannedSave, Saved
from .publish import publish, unfinished_paths
from .staging import StagingFolder, clear_leftovers, staged
from .target import check_space
from .writer import Writer

_COPY_BYTES = 2**22


def write_together(
    saves: Sequence[PlannedSave], folders: ExitStack, progress: Progress | None, workers: int | None = None
) -> list[Callable[[], Saved]]:
    """Write and check all the saves in one run. For each, returns the function that moves it into place.

    What has not been moved is deleted when `folders` closes.
    """
    try:
        drafts = [_Draft(it, folders.enter_context(_staged_for(it))) for it in saves]
        _write(drafts, progress or (lambda done, total: None), workers)
        return [it.finish for it in drafts]
    except OSError as error:
        remedy = "Check the drive's free space and permissions, and that the path is not too long."
        raise WeightloomError(
            f"{saves[0].target.path} could not be written: {explained(error, remedy)} Nothing was replaced."
        ) from None


def _staged_for(save: PlannedSave) -> AbstractContextManager[StagingFolder]:
    folder = save.target.path.parent
    clear_leftovers(folder)
    save.target.check(save.sources)
    save.target.check_unused()
    folder.mkdir(parents=True, exist_ok=True)
    check_space(folder, sum(save.files.sizes.values()))
    return staged(folder)


class _Draft:
    """A save's files, in their staging folder."""

    def __init__(self, save: PlannedSave, staging: StagingFolder) -> None:
        save.target.check_length(staging.root)
        self.save, self._staging, self._paths = save, staging, unfinished_paths(staging, save.target)
        self._checksums: dict[str, int] = defaultdict(int)
        self._places = {
            key: (self._paths[name], offset)
            for name, (_, placement) in save.files.weights.items()
            for key, offset in placement.offsets.items()
        }
        for path in self._paths.values():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)  # so that a name which the drive refuses shows before the work

    def put(self, writer: Writer, key: str, start: int, chunk: torch.Tensor) -> None:
        path, offset = self._places[key]
        data = as_bytes(chunk)
        if self.save.container.needs_checksums:
            self._checksums[key] = zlib.crc32(data, self._checksums[key])
        writer.write(path, offset + start * chunk.element_size(), data)

    def write_the_rest(self, writer: Writer, poll: Callable[[], None]) -> None:
        for name, (_, placement) in self.save.files.weights.items():
            for offset, data in placement.frame(self._checksums):
                writer.write(self._paths[name], offset, memoryview(data))
        for name, content in self.save.files.others.items():
            _copy(content, self._paths[name], writer, poll)

    def check(self, poll: Callable[[], None]) -> None:
        for name, (tensors, _) in self.save.files.weights.items():
            poll()
            written = read_file(SourceFile.at(self._paths[name]))
            expected = {key: (it.encoding, it.shape) for key, it in tensors.items()}
            if {key: (it.encoding, it.shape) for key, it in written.tensors.items()} != expected:
                raise OSError("it does not read back as it was written")
            if self.save.container.second_opinion:
                self.save.container.second_opinion(self._paths[name], written)

    def finish(self) -> Saved:
        return self.save.result("Saved", publish(self._staging, self._paths, self.save.target))


def _write(drafts: Sequence[_Draft], progress: Progress, workers: int | None) -> None:
    outputs = [it.save.files.outputs for it in drafts]
    total = sum(step.nbytes for steps in outputs for step in steps.values())

    def poll() -> None:
        progress(total, total)

    progress(0, total)
    with Writer() as writer:
        sinks = [(steps, partial(it.put, writer)) for it, steps in zip(drafts, outputs, strict=True)]
        for draft, findings in zip(drafts, stream_together(sinks, progress, workers), strict=True):
            draft.save.report.extend(findings.report)
            draft.write_the_rest(writer, poll)
        writer.finish(poll)
    for draft in drafts:
        draft.check(poll)


def _copy(content: SourceFile | bytes, path: Path, writer: Writer, poll: Callable[[], None]) -> None:
    if isinstance(content, bytes):
        writer.write(path, 0, memoryview(content))
        return
    for offset in range(0, max(content.size, 1), _COPY_BYTES):
        poll()
        writer.write(path, offset, memoryview(content.read(offset, _COPY_BYTES)))
