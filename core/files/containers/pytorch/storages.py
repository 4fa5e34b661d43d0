"""Where a pickle's storages lie: in a zip archive, or one after another in the format before torch 1.6."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import torch

from ....basics import limits
from ....basics.errors import WeightloomError
from ....basics.source_file import SourceFile
from ....engine import CHUNK, Step, Workspace
from ....engine.bits import as_bytes
from ....model.dtypes import BY_NAME, DType
from ..container import cut_off, damaged, is_count
from .inert_pickle import BadPickle, Global, Persistent, read_pickle

STORAGE_CLASSES = {
    "torch.DoubleStorage": BY_NAME["fp64"],
    "torch.FloatStorage": BY_NAME["fp32"],
    "torch.HalfStorage": BY_NAME["fp16"],
    "torch.BFloat16Storage": BY_NAME["bf16"],
    "torch.LongStorage": BY_NAME["int64"],
    "torch.IntStorage": BY_NAME["int32"],
    "torch.ShortStorage": BY_NAME["int16"],
    "torch.CharStorage": BY_NAME["int8"],
    "torch.ByteStorage": BY_NAME["uint8"],
    "torch.BoolStorage": BY_NAME["bool"],
    "torch.ComplexFloatStorage": BY_NAME["complex64"],
}
UNTYPED_STORAGE = "torch.storage.UntypedStorage"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


@dataclass(frozen=True)
class Storage:
    offset: int
    nbytes: int
    unpacked: Step | None = None  # set if it is compressed, and so cannot be read in place


def describe(reference: Any) -> tuple[str, DType, int]:
    """A storage's name, element type and length."""
    match reference:
        case Persistent(["storage", Global(kind), str() as name, _, numel, *view]) if is_count(numel):
            dtype = BY_NAME["uint8"] if kind == UNTYPED_STORAGE else STORAGE_CLASSES.get(kind.replace(".cuda", ""))
            if dtype is None:
                raise BadPickle(f"it holds a {kind[:80]}, which is no ordinary tensor")
            if view in ([], [None]):
                return name, dtype, numel
    raise BadPickle("a tensor's storage is not described properly")


def read_zip(file: SourceFile) -> tuple[Any, dict[str, Storage]]:
    with file.open() as raw, _archive(file, raw) as archive:
        members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
        index = next((name for name in members if name.rpartition("/")[2] == "data.pkl"), None)
        if index is None:
            raise WeightloomError(f"{file.path} is a zip archive, but not a PyTorch checkpoint. Unpack it first.")
        root = index.removesuffix("data.pkl")
        if root + "constants.pkl" in members:
            raise WeightloomError(f"{file.path} is a TorchScript program. Save its `state_dict()` instead.")
        if root + "byteorder" in members and archive.open(members[root + "byteorder"]).read(3) == b"big":
            raise _big_endian(file)
        unpacked = sum(member.file_size for member in members.values())
        limits.enforce(unpacked, limits.unpacked_bytes(file.size), "bytes once unpacked", file.path)
        limits.enforce(members[index].file_size, limits.PICKLE_BYTES, "bytes of pickle", file.path)
        value, _ = read_pickle(io.BytesIO(archive.open(members[index]).read(limits.PICKLE_BYTES)), file.path)
        folder = root + "data/"
        return value, {
            name.removeprefix(folder): _locate(file, raw, member)
            for name, member in members.items()
            if name.startswith(folder)
        }


def _locate(file: SourceFile, raw: IO[bytes], member: zipfile.ZipInfo) -> Storage:
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        return Storage(member.header_offset, member.file_size, _Unpack(file, member))
    raw.seek(member.header_offset)
    magic, name_size, extra_size = struct.unpack("<4s22xHH", raw.read(30))
    offset = member.header_offset + 30 + name_size + extra_size
    if magic != b"PK\3\4" or member.compress_size != member.file_size or offset + member.file_size > file.size:
        raise damaged(file, f"its member {member.filename} is not where the archive says")
    return Storage(offset, member.file_size)


class _Unpack(Step):
    is_whole = True
    is_arithmetic = False

    def __init__(self, file: SourceFile, member: zipfile.ZipInfo) -> None:
        super().__init__(member.file_size, torch.uint8, file.path.name)
        self._file, self._member = file, member

    def fill(self, out: torch.Tensor, start: int, given: Sequence[torch.Tensor], work: Workspace) -> None:
        with _archive(self._file, work.file(self._file)) as archive, archive.open(self._member) as packed:
            for piece in out.split(4 * CHUNK):
                work.check_stop()
                data = packed.read(len(piece))
                if len(data) < len(piece):
                    raise EOFError("a member ends early")
                as_bytes(piece)[:] = data


@contextmanager
def _archive(file: SourceFile, raw: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(raw) as archive:
            if any(member.compress_type > zipfile.ZIP_DEFLATED for member in archive.infolist()):
                raise WeightloomError(f"{file.path} is packed by a method that torch cannot read. Zip it plainly.")
            yield archive
    except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise damaged(file, f"its zip archive is cut off or unreadable ({str(error)[:200]})") from None


def read_legacy(file: SourceFile) -> tuple[Any, dict[str, Storage]]:
    """Read the format from before torch 1.6: five pickles, then each storage preceded by its length."""
    head = io.BytesIO(file.read(0, limits.PICKLE_BYTES))
    if read_pickle(head, file.path)[0] != _LEGACY_MAGIC:
        raise WeightloomError(f"{file.path} is a Python pickle, but not from `torch.save`. Save it with torch.")
    _version, (system, _), (value, references), (names, _) = (read_pickle(head, file.path) for _ in range(4))
    if not isinstance(system, dict) or not isinstance(names, list):
        raise BadPickle("its list of storages is missing")
    if not system.get("little_endian", True):
        raise _big_endian(file)
    sizes = {name: (numel, dtype.nbytes(numel)) for name, dtype, numel in map(describe, references)}
    storages, offset = {}, head.tell()
    for name in names:
        if not isinstance(name, str) or name not in sizes or name in storages:
            raise BadPickle("it lists a storage that no tensor uses")
        storages[name] = Storage(offset + 8, sizes[name][1])
        offset += 8 + sizes[name][1]
    if offset > file.size:
        raise cut_off(file, offset)
    for name, storage in storages.items():
        if int.from_bytes(file.read(storage.offset - 8, 8), "little") != sizes[name][0]:
            raise BadPickle("a storage has another length than its tensors say")
    return value, storages


def _big_endian(file: SourceFile) -> WeightloomError:
    return WeightloomError(f"{file.path} was saved on a big-endian machine. Load it in torch and save it again.")
