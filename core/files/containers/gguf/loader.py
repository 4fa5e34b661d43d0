"""What ComfyUI-GGUF can load."""

from ....model.anatomy.roles import is_vocabulary
from ....model.dtypes import BF16, FP16, FP32, DType
from ....model.loadability import takes_blocks
from ....model.state_dict import StateDict
from ....model.tensor import BlockTensor, LazyTensor, PlainTensor
from ..container import Loader
from .entries import ARCHITECTURE, value_of

_ACCEPTED_FROM_LLAMA_CPP = ("t5", "t5encoder", "llama", "qwen2vl", "qwen3", "qwen3vl")


def loaders_doubt(state_dict: StateDict) -> str:
    """A warning if ComfyUI-GGUF would refuse the file outright, or ""."""
    main = state_dict.anatomy.components[0]
    if main.kind in ("vae", "lora") or not main.family.in_gguf:
        what = {"vae": "a VAE", "lora": "a LoRA"}.get(main.kind, main.family)
        return f"ComfyUI-GGUF cannot load {what}. For ComfyUI, save this as safetensors."
    architecture = value_of(state_dict.provenance.typed_metadata, ARCHITECTURE)
    if state_dict.is_from_llama_cpp and architecture not in _ACCEPTED_FROM_LLAMA_CPP:
        return f"Like its source, this is a `{str(architecture)[:40]}` file, which not every ComfyUI-GGUF accepts."
    return ""


def dtype_in_gguf(state_dict: StateDict, key: str, dtype: DType) -> DType:
    """The type of a plain tensor: its own where ComfyUI-GGUF can load that, else the least that holds its values."""
    if dtype.is_real and state_dict.is_from_llama_cpp and len(state_dict.tensors[key].shape) == 1:
        return FP32  # llama.cpp computes with no other norms
    if not dtype.is_real or dtype is FP16 or (dtype is BF16 and takes_blocks(state_dict, key)):
        return dtype
    return FP16 if dtype.bits == 8 and len(state_dict.tensors[key].shape) > 1 else FP32


def bytes_in_gguf(state_dict: StateDict, key: str, tensor: LazyTensor) -> int:
    if isinstance(tensor, PlainTensor):
        return dtype_in_gguf(state_dict, key, tensor.dtype).nbytes(tensor.numel)
    return tensor.nbytes


def _embeddings(state_dict: StateDict) -> list[str]:
    """The embeddings to quantize. ComfyUI-GGUF unpacks one once, on loading, only under llama.cpp's name."""
    tensors = state_dict.tensors if state_dict.is_from_llama_cpp else {}
    words = (key for key, tensor in tensors.items() if is_vocabulary(key, tensor) or key == "lm_head.weight")
    return [key for key in words if not isinstance(tensors[key], BlockTensor)]


COMFYUI_GGUF = Loader(
    decodes=takes_blocks,
    also_by_default=_embeddings,
    needs=lambda state_dict: "the ComfyUI-GGUF pack, and a `filename` that ends in `.gguf`",
    why_spared="that ComfyUI-GGUF would not decode",
    why_none="ComfyUI-GGUF would decode no selected tensor of {}. It takes the linear layers of diffusion models and "
    "text encoders.",
)
