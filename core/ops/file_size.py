"""Estimates of the bytes that tensors take in a file, header included. They err on the large side."""

import json
from typing import Any

from ..files.containers import container_of
from ..files.containers.container import Container
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, QuantizedTensor

_ENTRY_BYTES = 100  # of header for one tensor, besides its key
_TEXT_BYTES = 20  # of header for one entry of metadata, besides its text
_MOST_ROOM = 2_000_000  # a workflow of several hundred nodes


def file_bytes(container: Container[Any], state_dict: StateDict, key: str, tensor: LazyTensor) -> int:
    entries = len(tensor.parts) + 3 if isinstance(tensor, QuantizedTensor) else 1
    return container.nbytes(state_dict, key, tensor) + entries * (len(json.dumps(key)) + _ENTRY_BYTES)


def metadata_bytes(state_dict: StateDict) -> int:
    texts = state_dict.metadata_to_save
    typed = sum(len(name) + len(value) + _TEXT_BYTES for name, value in state_dict.provenance.typed_metadata.items())
    return typed + sum(len(json.dumps(it)) + _TEXT_BYTES for it in texts.items())


def recipe_room(nbytes: int) -> int:
    """The bytes to reserve in a file of this size for the recipe and the workflow that Save adds."""
    return min(nbytes // 100, _MOST_ROOM)


def file_sizes(state_dict: StateDict) -> dict[str, int]:
    """The bytes of each key, and under an empty key those of the metadata."""
    container = container_of(state_dict)
    sizes = {key: file_bytes(container, state_dict, key, tensor) for key, tensor in state_dict.tensors.items()}
    return sizes | {"": metadata_bytes(state_dict)}


def file_size(state_dict: StateDict) -> int:
    return sum(file_sizes(state_dict).values())
