"""What every file format provides."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...basics import limits
from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...model.dtypes import DType
from ...model.tensor import PlainTensor


@dataclass
class Contents:
    """A file's tensors in the order of their bytes, with quantized layers still in their parts."""

    tensors: dict[str, PlainTensor]
    container: str
    metadata: dict[str, str] = field(default_factory=dict)
    report: Report = field(default_factory=Report)


@dataclass(frozen=True)
class FileLayout:
    """A file planned in full before any tensor is computed."""

    size: int
    offsets: Mapping[str, int]
    frame: Callable[[Mapping[str, int]], list[tuple[int, bytes]]]  # all but the tensors, given their CRC-32s


@dataclass(frozen=True)
class Container:
    name: str
    extensions: tuple[str, ...]  # the first is the one that we write
    shard_extension: str
    holds_metadata: bool
    needs_checksums: bool
    holds: Callable[[DType], bool]
    recognises: Callable[[bytes], bool]
    read: Callable[[SourceFile], Contents]
    lay_out: Callable[[Mapping[str, PlainTensor], Mapping[str, str]], FileLayout]
    second_opinion: Callable[[Path, Contents], None] | None = None  # has another reader open a finished file


def damaged(file: SourceFile, what: str) -> WeightloomError:
    return WeightloomError(f"{file.path} is damaged: {what}. Download or save it again.")


def cut_off(file: SourceFile, expected: int) -> WeightloomError:
    return WeightloomError(
        f"{file.path} is cut off: it should have at least {expected:,} bytes and has {file.size:,}. "
        "Finish the download, or download it again."
    )


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**62


def is_shape(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) > limits.DIMENSIONS or not all(map(is_count, value)):
        return False
    extent = 1
    for size in value:
        extent *= max(size, 1)  # torch refuses a huge shape even if a zero makes it empty
    return is_count(extent)


def check_keys(keys: Sequence[str], where: object) -> None:
    limits.enforce(len(keys), limits.TENSORS, "tensors", where)
    limits.enforce(max(map(len, keys), default=0), limits.KEY_LENGTH, "characters in a key", where)
    try:
        "".join(keys).encode()
    except UnicodeError:
        raise WeightloomError(f"{where}: a key is not valid Unicode. Save the model again.") from None
