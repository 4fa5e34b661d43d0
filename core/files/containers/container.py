"""The interface that every container provides, and checks that their readers share."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...basics import limits
from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...engine import Step
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, QuantizedTensor
from ...quant import Format

Stored = TypeVar("Stored", bound=LazyTensor)  # what one entry of the container holds
Metadata = Mapping[str, str | bytes]  # bytes are a value that only its own container understands


@dataclass
class Contents(Generic[Stored]):
    """A file's entries, in the order of their bytes."""

    tensors: dict[str, Stored]
    container: str
    metadata: dict[str, str | bytes] = field(default_factory=dict)
    report: Report = field(default_factory=Report)


@dataclass(frozen=True)
class Placement:
    """A file planned in full before any tensor is computed."""

    size: int
    offsets: Mapping[str, int]
    data: Mapping[str, Step]  # what goes at each offset
    frame: Callable[[Mapping[str, int]], list[tuple[int, bytes]]]  # all but the tensors, given their CRC-32s


@dataclass(frozen=True)
class Loader:
    """What opens a container in ComfyUI. It decides which layers may be quantized."""

    decodes: Callable[[StateDict, str], bool]  # whether it would decode this key
    also_by_default: Callable[[StateDict], list[str]]  # the keys to quantize besides the linear layers in blocks
    needs: Callable[[StateDict], str]  # what the user must have to load its quantized layers
    why_spared: str  # ends "3 tensors ..."
    why_none: str  # a sentence with a place for the model


@dataclass(frozen=True)
class Container(Generic[Stored]):
    """A kind of file. It alone knows how its entries stand for a state dict's tensors."""

    name: str
    extensions: tuple[str, ...]  # the first is the one that we write
    recognises: Callable[[bytes], bool]  # by a file's first bytes

    read: Callable[[SourceFile], Contents[Stored]]
    # From the entries of all shards, their metadata, the model's config and its path: the tensors and their metadata.
    join: Callable[
        [Mapping[str, Stored], Metadata, Mapping[str, Any], object, Report], tuple[dict[str, LazyTensor], Metadata]
    ]

    # From a state dict and `quant_layout`: for each key, the entries that stand for it and belong in one shard.
    spell: Callable[[StateDict, str, Report], dict[str, dict[str, Stored]]]
    place: Callable[[Mapping[str, Stored], Metadata], Placement]
    shard_name: Callable[[str], tuple[str, str]]  # from the model's stem: the stem and the extension within a folder
    holds: Callable[[Format | QuantizedTensor], bool]
    loader: Loader
    nbytes: Callable[[StateDict, str, LazyTensor], int] = lambda state_dict, key, tensor: tensor.nbytes  # in the file
    own_entries: Callable[[StateDict], Metadata] = lambda state_dict: {}  # added to the metadata
    holds_metadata: bool = True
    stands_alone: bool = False  # one file has one whole model, with no shards and no side files
    needs_checksums: bool = False
    second_opinion: Callable[[Path, Contents[Stored]], None] | None = None  # has another reader open a finished file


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
    return is_count(math.prod(max(size, 1) for size in value))  # torch refuses a huge shape even if it is empty


def check_keys(keys: Sequence[str], where: object) -> None:
    limits.enforce(len(keys), limits.TENSORS, "tensors", where)
    limits.enforce(max(map(len, keys), default=0), limits.KEY_LENGTH, "characters in a key", where)
    try:
        "".join(keys).encode()
    except UnicodeError:
        raise WeightloomError(f"{where}: a key is not valid Unicode. Save the model again.") from None
