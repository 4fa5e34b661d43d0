"""What ComfyUI's own loaders take from a safetensors file or a pickle: codes, with their scales beside them."""

from ...model.loadability import takes_scale
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, QuantizedTensor
from ...quant import FORMATS, Format
from ...quant.gguf.blocks import BlockFormat
from ..layers.spell import fits_legacy, keeps_tags
from .container import Loader


def has_separate_scales(it: Format | QuantizedTensor) -> bool:
    return not isinstance(it, BlockFormat | BlockTensor)


def _decodes(state_dict: StateDict, key: str) -> bool:
    return key in state_dict.anatomy.matrices and key.endswith(".weight") and takes_scale(state_dict, key)


def _needs(state_dict: StateDict) -> str:
    if any(FORMATS[it.encoding].is_newer for it in state_dict.tensors.values() if it.encoding in FORMATS):
        return "a ComfyUI newer than 0.33"
    if fits_legacy(state_dict) and not keeps_tags(state_dict):
        return "any ComfyUI from 0.3.64"
    return "a ComfyUI as new as 0.33; 0.3.64 cannot load it"


STOCK = Loader(
    decodes=_decodes,
    also_by_default=lambda state_dict: [],
    needs=_needs,
    why_spared="whose scale ComfyUI would ignore",
    why_none="ComfyUI would ignore a scale on every selected tensor of {}. It reads scales on the linear layers of "
    "diffusion models and of most large text encoders.",
)
