"""Turns state dicts into torch tensors that are backed by files, and so cost no RAM.

Unchanged ones are mapped where they lie. The others are streamed into a temporary file, which has no name that could
outlive the process, is never flushed, and goes with its last tensor.
"""

import mmap
import shutil
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.source_file import SourceFile, explained
from ..basics.wording import counted, size_text
from ..engine import Progress
from ..engine.bits import as_bytes
from ..fusion import stream
from ..model.state_dict import StateDict
from ..model.tensor import PlainTensor
from ..steps.sources import FileRange
from .containers import read_file, safetensors
from .containers.container import Placement
from .frozen import MappedRange, OnLoss, Release, keep_frozen, open_frozen
from .memory import spelled_for_torch

TorchTensors = dict[str, torch.Tensor]
Places = Mapping[str, tuple[int, PlainTensor]]  # each key of a safetensors file, with its offset
Key = tuple[int, str]  # a state dict's position, and a key in it
_LEAST_SHARE = 0.01  # of the bytes. A source that gives less is not worth keeping open


@dataclass(frozen=True)
class MappedFile:
    tensors: TorchTensors
    range: MappedRange
    mapping: object  # the range is mapped for as long as this lives


def map_privately(file: IO[bytes], path: Path | None, places: Places) -> MappedFile:
    """Map a file copy-on-write, so that writing to its tensors leaves the file as it is."""
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    tensors = {
        key: torch.frombuffer(mapping, dtype=it.dtype.carrier, count=it.numel, offset=offset).view(it.shape)
        for key, (offset, it) in places.items()
        if it.numel
    }
    return MappedFile(tensors, MappedRange(torch.frombuffer(mapping, dtype=torch.uint8).data_ptr(), True), mapping)


@dataclass
class Mapper:
    folder: Path  # for temporary files
    lost: OnLoss
    map_file: Callable[[IO[bytes], Path | None, Places], MappedFile] = map_privately
    may_map: Callable[[SourceFile], bool] = lambda source: True
    temporary_files: "weakref.WeakSet[_Keeper]" = field(default_factory=weakref.WeakSet)  # those still in use

    def tensors(self, state_dicts: Sequence[StateDict], report: Report, progress: Progress) -> list[TorchTensors]:
        """For each state dict, the tensors that Save would write."""
        wanted = {(n, key): it for n, model in enumerate(state_dicts) for key, it in spelled_for_torch(model, report)}
        found = {key: torch.empty(it.shape, dtype=it.dtype.carrier) for key, it in wanted.items() if not it.numel}
        sources = [source for source in _by_source(wanted).items() if self.may_map(source[0])]
        lent = [self._from_source(source, own) for source, own in sources]
        found |= {key: tensor for tensors in lent for key, tensor in tensors.items()}
        if nbytes := sum(it.nbytes for it in found.values()):
            report.add("Unchanged", f"{size_text(nbytes)}, read straight from {counted(sum(map(bool, lent)), 'file')}")
        if rest := {key: it for key, it in wanted.items() if key not in found}:
            found |= self._from_temporary_file(rest, report, progress)
        return [{key[1]: found[key] for key in wanted if key[0] == n} for n in range(len(state_dicts))]

    def _from_source(
        self, source: SourceFile, wanted: Mapping[int, tuple[Key, PlainTensor]]
    ) -> dict[Key, torch.Tensor]:
        """Map unchanged tensors where they lie. If that is unsafe, return none: they are copied like computed ones."""
        contents = read_file(source)
        is_safetensors = contents.container == safetensors.CONTAINER.name
        if not is_safetensors or any(it.dtype.is_rare for it in contents.tensors.values()):
            return {}
        places = {key: (it.data.offset, it) for key, it in contents.tensors.items()}
        if (file := open_frozen(source)) is None:
            return {}
        with ExitStack() as unless_kept:
            unless_kept.enter_context(file)
            source.check(file)
            try:
                mapped = self.map_file(file, source.path, places)
            except (OSError, ValueError, RuntimeError):  # a header that only we can read, or no room for the mapping
                return {}
            unless_kept.pop_all()
        _Keeper(mapped, keep_frozen(file, source, mapped.range, self.folder, self.lost))
        matches = ((name, stored, *wanted[offset]) for name, (offset, stored) in places.items() if offset in wanted)
        return {
            key: mapped.tensors[name].view(tensor.shape)
            for name, stored, key, tensor in matches
            if (stored.dtype, stored.numel) == (tensor.dtype, tensor.numel)
        }

    def _from_temporary_file(
        self, wanted: Mapping[Key, PlainTensor], report: Report, progress: Progress
    ) -> dict[Key, torch.Tensor]:
        is_one = len({key for _, key in wanted}) == len(wanted)
        names = {key: key[1] if is_one else f"{key[1]} ({key[0] + 1})" for key in wanted}
        placement = safetensors.CONTAINER.place({names[key]: it for key, it in wanted.items()}, {})
        remedy = "Make room there, or start ComfyUI with `--temp-directory` and a folder on another drive."
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            if (free := shutil.disk_usage(self.folder).free) < placement.size:
                if self.temporary_files:
                    remedy += " Models that ComfyUI still caches hold room there, unseen: a restart frees it."
                raise WeightloomError(
                    f"The changed weights need a temporary file of {size_text(placement.size)}, and {self.folder} has "
                    f"{size_text(free)} free. {remedy} Quantize makes them smaller."
                )
            with ExitStack() as unless_kept:
                file = unless_kept.enter_context(tempfile.TemporaryFile(dir=self.folder, prefix="weightloom-"))
                report.add("Computed", f"{size_text(placement.size)}, in a temporary file that goes with the model")
                report.extend(_fill(file, placement, progress))
                places = {names[key]: (placement.offsets[names[key]], it) for key, it in wanted.items()}
                mapped = self.map_file(file, None, places)
                unless_kept.pop_all()
        except OSError as error:
            raise WeightloomError(f"{self.folder} cannot be written: {explained(error, remedy)}") from None
        self.temporary_files.add(_Keeper(mapped, file.close))
        return {key: mapped.tensors[name] for key, name in names.items()}


class _Keeper:
    """Lives as long as any of a file's tensors, and then calls `release` before the file is unmapped."""

    def __init__(self, mapped: MappedFile, release: Release) -> None:
        weakref.finalize(self, lambda mapping: release(), mapped.mapping)
        for tensor in mapped.tensors.values():
            storage: Any = tensor.untyped_storage()
            storage.weightloom_keeper = self


def _by_source(tensors: Mapping[Key, PlainTensor]) -> dict[SourceFile, dict[int, tuple[Key, PlainTensor]]]:
    """Group the unchanged tensors by file and offset. Of two at one offset, the second is left to be copied."""
    found: dict[SourceFile, dict[int, tuple[Key, PlainTensor]]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if isinstance(step := tensor.stored, FileRange) and step.numel and step.offset % step.dtype.itemsize == 0:
            found[step.file].setdefault(step.offset, (key, tensor))
    least = _LEAST_SHARE * sum(tensor.nbytes for tensor in tensors.values())
    return {source: own for source, own in found.items() if sum(it.nbytes for _, it in own.values()) >= least}


def _fill(file: IO[bytes], placement: Placement, progress: Progress) -> Report:
    writing = threading.Lock()

    def write(offset: int, data: bytes | memoryview) -> None:
        with writing:
            file.seek(offset)
            file.write(data)

    def put(key: str, start: int, chunk: torch.Tensor) -> None:
        write(placement.offsets[key] + start * chunk.element_size(), as_bytes(chunk))

    for offset, data in placement.frame({}):
        write(offset, data)
    findings = stream(placement.data, put, progress)
    file.flush()  # to the system's cache, not to the disk
    return findings.report
