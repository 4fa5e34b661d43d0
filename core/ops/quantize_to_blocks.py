"""Quantize, for GGUF's formats."""

from collections import Counter

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, some
from ..model.profile import Profile
from ..model.state_dict import StateDict
from ..model.tensor import BlockTensor, LazyTensor
from ..quant import Mix
from ..quant.gguf.blocks import encode
from ..quant.gguf.mixes import fitting_type
from ..quant.gguf.types import BlockType
from ..steps.neighbours import Rounding


def in_blocks(
    state_dict: StateDict,
    layers: list[str],
    mix: Mix,
    profile: Profile | None,
    rounding: str,
    label: str,
    report: Report,
) -> dict[str, LazyTensor]:
    """The layers that change."""
    position = {key: index for index, block in enumerate(state_dict.anatomy.blocks) for key in block.keys}
    wanted = mix.types(sorted(layers, key=lambda key: position.get(key, len(position))))
    kinds = {key: kind for key in layers if (kind := type_for(state_dict, key, wanted[key]))}
    if misfits := [key for key in layers if key not in kinds]:
        if not kinds:
            raise WeightloomError(f"No selected layer of {state_dict.name} makes blocks of 32 values. Change `keys`.")
        report.warn(f"Not quantized: {counted(len(misfits), 'layer')} with no whole blocks: {some(misfits, 2)}.")
    tensors = {
        key: state_dict.tensors[key] for key, kind in kinds.items() if state_dict.tensors[key].encoding != kind.name
    }
    energies = (
        profile.input_energies(state_dict, list(state_dict.anatomy.matrices & tensors.keys()), report)
        if profile
        else {}
    )

    counts = Counter(kind.name for kind in kinds.values())
    report.add("Types", ", ".join(f"{count:,} {name}" for name, count in counts.most_common()))
    if energies:
        report.add("Rounded by", "what your prompts use, from the profile")
    if twice := [key for key, it in tensors.items() if isinstance(it, BlockTensor) and it.format != "Q8_0"]:
        report.warn(
            f"{counted(len(twice), 'layer')} will be rounded a second time, which costs quality. If you can, start "
            "from the unquantized model or its Q8_0."
        )
    return {
        key: encode(kinds[key], it, Rounding(rounding, key, label), energies.get(key)) for key, it in tensors.items()
    }


def type_for(state_dict: StateDict, key: str, name: str) -> BlockType | None:
    """ComfyUI-GGUF lets a block run on into the next row. llama.cpp does not."""
    tensor = state_dict.tensors[key]
    return fitting_type(name, tensor.shape[-1] if state_dict.is_from_llama_cpp else tensor.numel)
