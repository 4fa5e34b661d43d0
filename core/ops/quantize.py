from collections.abc import Mapping

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, require_choice, some
from ..families import InComfy
from ..model.anatomy.roles import is_vocabulary
from ..model.dtypes import BF16
from ..model.loadability import comfy_warnings, takes_blocks, takes_packing, takes_scale, warn_if_unknown
from ..model.profile import Profile
from ..model.selector import select_weights
from ..model.state_dict import StateDict
from ..model.tensor import BlockTensor, LazyTensor, QuantizedTensor
from ..quant import FORMATS, Codec, Mix, comfy_needed
from ..steps.neighbours import ROUNDINGS, Rounding
from .cast import narrow_default, report_size, rounded
from .quantize_to_blocks import in_blocks


def quantize(
    state_dict: StateDict,
    format: str = "fp8_e4m3fn_scaled",
    keys: str = "",
    rounding: str = "auto",
    profile: Profile | None = None,
    *,
    label: str = "Quantize",
) -> StateDict:
    """Store linear layers as codes with scales. Only weights that ComfyUI would decode are touched."""
    require_choice("format", format, FORMATS)
    require_choice("rounding", rounding, ROUNDINGS)
    report, chosen = Report(), FORMATS[format]
    is_for_gguf = isinstance(chosen, Mix)
    layers = quantizable(state_dict, keys, report, is_for_gguf)
    if isinstance(chosen, Mix):
        if profile:
            profile.check(state_dict)
        changed = in_blocks(state_dict, layers, chosen, profile, rounding, label, report)
    else:
        if profile:
            report.warn(f"{format} has no use for a `profile`. GGUF's formats have, and so has Quantize to Budget.")
        changed = _with_scales(state_dict, layers, chosen, rounding, label, report)
    tensors = {**state_dict.tensors, **changed}
    if not keys.strip():
        tensors |= unfit_for_its_file(state_dict, tensors, layers, is_for_gguf, label, report)

    copied = [key for key, tensor in tensors.items() if tensor is state_dict.tensors[key]]
    already = sum(isinstance(tensors[key], QuantizedTensor) for key in set(layers).intersection(copied))
    report.rows[:0] = [
        ("Quantized", f"{counted(len(changed), 'layer')} to {format}"),
        ("Copied", counted(len(copied), "tensor") + (f", {already:,} of them already {format}" if already else "")),
        ("Needs", comfy_needed([format])),
    ]
    result = state_dict.edited(report, profile if is_for_gguf else None, tensors=tensors, after="Quantize")
    report_size(report, state_dict, result)
    report.warnings += comfy_warnings(result)
    return result


def _with_scales(
    state_dict: StateDict, layers: list[str], codec: Codec, rounding: str, label: str, report: Report
) -> dict[str, LazyTensor]:
    """The layers that change."""
    tensors = state_dict.tensors
    if misfits := [key for key in layers if not codec.fits(tensors[key].shape)]:
        for key in misfits:
            tensors[key].require_shape()
        rows, columns = codec.multiples
        need = f"{codec.name} needs {'rows and ' * (rows > 1)}columns in multiples of {columns}"
        if len(misfits) == len(layers):
            raise WeightloomError(f"{need}, which no selected layer of {state_dict.name} has. Choose another format.")
        report.warn(f"Not quantized: {counted(len(misfits), 'layer')}, since {need}: {some(misfits, 2)}.")
        layers = [key for key in layers if codec.fits(tensors[key].shape)]
    if measured := [key for key in layers if not is_allowed(codec, state_dict, key)]:
        report.add(
            "Spared", f"{counted(len(measured), 'layer')} by whose width ComfyUI tells the model: {some(measured, 2)}"
        )
        layers = [key for key in layers if key not in measured]
    changed = [key for key in layers if tensors[key].encoding != codec.name or is_foreign(tensors[key])]
    return {key: codec.quantize(tensors[key], Rounding(rounding, key, label)) for key in changed}


def unfit_for_its_file(
    state_dict: StateDict,
    tensors: Mapping[str, LazyTensor],
    layers: list[str],
    is_for_gguf: bool,
    label: str,
    report: Report,
) -> dict[str, LazyTensor]:
    """What is left of a quantization that the new one's kind of file cannot hold, in bf16."""
    components = {state_dict.anatomy.component_of[key] for key in layers}
    left = {
        key: rounded(tensor, BF16, Rounding("auto", key, label))
        for key, tensor in tensors.items()
        if isinstance(tensor, QuantizedTensor)
        and isinstance(tensor, BlockTensor) != is_for_gguf
        and state_dict.anatomy.component_of[key] in components
    }
    if left:
        report.add("To bf16", f"{counted(len(left), 'tensor')} in the old format: {some(left, 2)}")
    return dict(left)


def is_allowed(codec: Codec, state_dict: StateDict, key: str) -> bool:
    return not codec.packs or takes_packing(state_dict, key)


def is_foreign(tensor: LazyTensor) -> bool:
    """Quantized in another tool's spelling, which ComfyUI does not read."""
    return isinstance(tensor, QuantizedTensor) and not isinstance(tensor, BlockTensor) and tensor.tag is None


def _default(state_dict: StateDict, is_for_gguf: bool) -> str:
    """ComfyUI-GGUF unpacks an embedding once, as it loads, only if that has llama.cpp's name."""
    if not (is_for_gguf and state_dict.is_from_llama_cpp):
        return narrow_default(state_dict)
    words = (key for key, it in state_dict.tensors.items() if is_vocabulary(key, it) or key == "lm_head.weight")
    return ", ".join(
        [narrow_default(state_dict), *(key for key in words if not isinstance(state_dict.tensors[key], BlockTensor))]
    )


def quantizable(state_dict: StateDict, keys: str, report: Report, is_for_gguf: bool = False) -> list[str]:
    anatomy = state_dict.anatomy
    layers: list[str] = []
    spared: list[str] = []
    for key in select_weights(state_dict, keys, _default(state_dict, is_for_gguf)):
        family = anatomy.component_of[key].family
        if family.in_comfy is InComfy.CONVERTS:
            remedy = (
                "Put To Comfy Keys before this node" if family.is_convertible else "Start from its single-file release"
            )
            raise WeightloomError(
                f"{state_dict.name} is {family}. ComfyUI would rename its keys and lose the scales, which ruins "
                f"the model. {remedy}, or use Cast for plain fp8."
            )
        fits = key in anatomy.matrices and key.endswith(".weight") and takes_scale(state_dict, key)
        (layers if (takes_blocks(state_dict, key) if is_for_gguf else fits) else spared).append(key)
    if not layers and is_for_gguf:
        raise WeightloomError(
            f"ComfyUI-GGUF would decode no selected tensor of {state_dict.name} ({some(spared)}). It takes the linear "
            "layers of diffusion models and text encoders. Change `keys`, or use Cast."
        )
    if not layers:
        raise WeightloomError(
            f"ComfyUI would ignore a scale on every selected tensor of {state_dict.name} ({some(spared)}). It reads "
            "scales on the linear layers of diffusion models and of most large text encoders. Change `keys`, or use "
            "Cast."
        )
    if spared:
        cause = "that ComfyUI-GGUF would not decode" if is_for_gguf else "whose scale ComfyUI would ignore"
        report.add("Spared", f"{counted(len(spared), 'tensor')} {cause}: {some(spared, 2)}")
    warn_if_unknown(
        state_dict, {anatomy.component_of[key] for key in layers}, "that ComfyUI takes these layers quantized", report
    )
    return layers
