"""What tensors will take in a file, header included. It errs on the large side."""

import json

from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..quant.gguf.plain import dtype_in_gguf

_ENTRY_BYTES = 100  # of header for one tensor, besides its key
_TEXT_BYTES = 20  # of header for one entry of metadata, besides its text
_MOST_ROOM = 2_000_000  # a workflow of several hundred nodes


def file_bytes(state_dict: StateDict, key: str, tensor: LazyTensor, is_for_gguf: bool) -> int:
    nbytes, entries = tensor.nbytes, len(tensor.parts) + 3 if isinstance(tensor, QuantizedTensor) else 1
    if is_for_gguf and isinstance(tensor, PlainTensor):
        nbytes = dtype_in_gguf(state_dict, key, tensor.dtype).nbytes(tensor.numel)
    return nbytes + entries * (len(json.dumps(key)) + _ENTRY_BYTES)


def metadata_bytes(state_dict: StateDict) -> int:
    texts = state_dict.metadata_to_save
    typed = sum(len(name) + len(value) + _TEXT_BYTES for name, value in state_dict.provenance.typed_metadata.items())
    return typed + sum(len(json.dumps(it)) + _TEXT_BYTES for it in texts.items())


def recipe_room(nbytes: int) -> int:
    """What a file of this size keeps free for the recipe and the workflow that Save adds."""
    return min(nbytes // 100, _MOST_ROOM)


def file_sizes(state_dict: StateDict) -> dict[str, int]:
    """For each key, and under an empty one for the metadata."""
    is_for_gguf = state_dict.has_blocks
    sizes = {key: file_bytes(state_dict, key, tensor, is_for_gguf) for key, tensor in state_dict.tensors.items()}
    return sizes | {"": metadata_bytes(state_dict)}
