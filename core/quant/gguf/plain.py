"""The type in which a GGUF holds a tensor that is not in blocks."""

from ...model.dtypes import BF16, FP16, FP32, DType
from ...model.loadability import takes_blocks
from ...model.state_dict import StateDict


def dtype_in_gguf(state_dict: StateDict, key: str, dtype: DType) -> DType:
    """Its own where ComfyUI-GGUF can load that, else the least that holds all its values."""
    if dtype.is_real and state_dict.is_from_llama_cpp and len(state_dict.tensors[key].shape) == 1:
        return FP32  # llama.cpp computes with no other norms
    if not dtype.is_real or dtype is FP16 or (dtype is BF16 and takes_blocks(state_dict, key)):
        return dtype
    return FP16 if dtype.bits == 8 and len(state_dict.tensors[key].shape) > 1 else FP32
