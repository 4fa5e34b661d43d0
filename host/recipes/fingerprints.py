"""Telling models apart from small samples. docs/formats.md defines them, since saved files hold them."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from ... import host
from ...core.basics.source_file import SourceFile
from ...core.engine import Progress
from ...core.engine.plan import inputs_first
from ...core.files.containers import read_file
from ...core.files.load import files_of
from ...core.files.shards import is_index
from ...core.steps.sources import FileRange

_FILE_SAMPLES, _FILE_SAMPLE_BYTES, _READ_BYTES = 64, 2**14, 2**22
_SMALL_MODEL, _TENSOR_SAMPLE_BYTES, _GLANCED_TENSORS = 2**23, 2**11, 8


def file_fingerprint(file: SourceFile) -> dict[str, Any]:
    """The size and a hash of evenly spaced samples, which covers a file of up to 1 MiB wholly."""
    stride = max(_FILE_SAMPLE_BYTES, file.size // _FILE_SAMPLES)
    samples = b"".join(file.read(offset, _FILE_SAMPLE_BYTES) for offset in range(0, file.size, stride))
    return {"size": file.size, "samples": hashlib.sha256(samples).hexdigest()[:32]}


def sha256(file: SourceFile, progress: Progress) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_READ_BYTES))
    with file.open() as opened:
        for offset in range(0, file.size, _READ_BYTES):
            progress(offset, file.size)
            file.read_into(opened, offset, piece := buffer[: file.size - offset])
            digest.update(piece)
    return digest.hexdigest()


@dataclass(frozen=True)
class Fingerprint:
    """Of one model's tensors, whatever its files are called and whatever metadata they have."""

    entry: SourceFile
    files: tuple[SourceFile, ...]

    @staticmethod
    def of(path: Path) -> "Fingerprint":
        files = files_of(path, side_files=False)
        new = Fingerprint(files[0], tuple(dict.fromkeys(it for it in files if not is_index(it.path.name))))
        return host.session().fingerprints.setdefault(new, new)

    def as_json(self) -> dict[str, Any]:
        return {"size": self.entry.size, "glance": self.glance, "tensors": self.tensors}

    @cached_property
    def glance(self) -> str:
        """A hash of a few tensors, with which a search passes over most models."""
        ranges = list(self._ranges())
        return _hash(ranges[:: max(1, len(ranges) // _GLANCED_TENSORS)], _TENSOR_SAMPLE_BYTES)

    @cached_property
    def tensors(self) -> str:
        ranges = list(self._ranges())
        is_small = sum(it.nbytes for _, it in ranges) <= _SMALL_MODEL
        return _hash(ranges, _SMALL_MODEL if is_small else _TENSOR_SAMPLE_BYTES)

    @cached_property
    def of_files(self) -> list[dict[str, Any]]:
        return list(map(file_fingerprint, self.files))

    def _ranges(self) -> Iterator[tuple[str, FileRange]]:
        stored = [it for file in self.files for it in read_file(file).tensors.items()]
        for key, tensor in sorted(stored, key=lambda it: it[0]):
            steps = inputs_first(list(tensor.data_steps.values()))
            yield from ((key, step) for step in steps if isinstance(step, FileRange))


def _hash(ranges: Sequence[tuple[str, FileRange]], most_bytes: int) -> str:
    """Hash each tensor's key, its length, and some bytes from its middle."""
    digest = hashlib.sha256()
    for file, neighbours in groupby(ranges, lambda it: it[1].file):
        with file.open() as opened:
            for key, data in neighbours:
                sample = memoryview(bytearray(min(data.nbytes, most_bytes)))
                file.read_into(opened, data.offset + (data.nbytes - len(sample)) // 2, sample)
                digest.update(f"{key} {data.nbytes} ".encode() + sample)
    return digest.hexdigest()[:32]
