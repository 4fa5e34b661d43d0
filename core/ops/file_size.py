"""What tensors will take in a file, header included. It errs on the large side."""

import json

from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..quant.gguf.plain import dtype_in_gguf

_ENTRY_BYTES = 100  # of header for one tensor, besides its key


def file_bytes(state_dict: StateDict, key: str, tensor: LazyTensor, is_for_gguf: bool) -> int:
    nbytes, entries = tensor.nbytes, len(tensor.parts) + 3 if isinstance(tensor, QuantizedTensor) else 1
    if is_for_gguf and isinstance(tensor, PlainTensor):
        nbytes = dtype_in_gguf(state_dict, key, tensor.dtype).nbytes(tensor.numel)
    return nbytes + entries * (len(key) + _ENTRY_BYTES)


def file_sizes(state_dict: StateDict) -> dict[str, int]:
    """For each key, and under an empty one for the metadata."""
    is_for_gguf = state_dict.has_blocks
    sizes = {key: file_bytes(state_dict, key, tensor, is_for_gguf) for key, tensor in state_dict.tensors.items()}
    texts = sum(len(json.dumps(it)) for it in state_dict.metadata.items())
    return sizes | {"": texts + sum(map(len, state_dict.typed_metadata.values()))}
