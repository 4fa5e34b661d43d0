from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, require_choice, some
from ..families import InComfy
from ..model.loadability import comfy_warnings, takes_packing, takes_scale, warn_if_unknown
from ..model.selector import select_weights
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, QuantizedTensor
from ..quant import CODECS, Codec, comfy_needed
from ..steps.snapping import ROUNDINGS, Rounding
from .cast import narrow_default, report_size


def quantize(
    state_dict: StateDict,
    format: str = "fp8_e4m3fn_scaled",
    keys: str = "",
    rounding: str = "auto",
    *,
    label: str = "Quantize",
) -> StateDict:
    """Store linear layers as codes with scales. Only weights whose scales ComfyUI honours are touched."""
    require_choice("format", format, CODECS)
    require_choice("rounding", rounding, ROUNDINGS)
    report = Report()
    layers = quantizable(state_dict, keys, report)
    tensors, codec = dict(state_dict.tensors), CODECS[format]
    if misfits := [key for key in layers if not codec.fits(tensors[key].shape)]:
        need = f"{format} needs rows in multiples of {codec.multiples[0]} and columns of {codec.multiples[1]}"
        if len(misfits) == len(layers):
            raise WeightloomError(f"{need}, which no selected layer of {state_dict.name} has. Choose another format.")
        report.warn(f"Not quantized: {counted(len(misfits), 'layer')}, since {need}: {some(misfits, 2)}.")
        layers = [key for key in layers if codec.fits(tensors[key].shape)]
    if measured := [key for key in layers if not is_allowed(codec, state_dict, key)]:
        report.add(
            "Spared", f"{counted(len(measured), 'layer')} by whose width ComfyUI tells the model: {some(measured, 2)}"
        )
        layers = [key for key in layers if key not in measured]
    changed = [key for key in layers if tensors[key].encoding != format or is_foreign(tensors[key])]
    for key in changed:
        tensors[key] = codec.quantize(tensors[key], Rounding(rounding, key, label))

    already = f", {len(layers) - len(changed):,} of them already {format}" if len(changed) < len(layers) else ""
    report.rows[:0] = [
        ("Quantized", f"{counted(len(changed), 'layer')} to {format}"),
        ("Copied", counted(len(tensors) - len(changed), "tensor") + already),
        ("Needs", comfy_needed([format])),
    ]
    result = state_dict.edited(report, tensors=tensors)
    report_size(report, state_dict, result)
    report.warnings += comfy_warnings(result)
    return result


def is_allowed(codec: Codec, state_dict: StateDict, key: str) -> bool:
    return not codec.packs or takes_packing(state_dict, key)


def is_foreign(tensor: LazyTensor) -> bool:
    """Quantized in another tool's spelling, which ComfyUI does not read."""
    return isinstance(tensor, QuantizedTensor) and tensor.tag is None


def quantizable(state_dict: StateDict, keys: str, report: Report) -> list[str]:
    anatomy = state_dict.anatomy
    layers: list[str] = []
    spared: list[str] = []
    for key in select_weights(state_dict, keys, narrow_default(state_dict)):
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
        (layers if fits else spared).append(key)
    if not layers:
        raise WeightloomError(
            f"ComfyUI would ignore a scale on every selected tensor of {state_dict.name} ({some(spared)}). It reads "
            "scales on the linear layers of diffusion models and of most large text encoders. Change `keys`, or use "
            "Cast."
        )
    if spared:
        report.add("Spared", f"{counted(len(spared), 'tensor')} whose scale ComfyUI would ignore: {some(spared, 2)}")
    warn_if_unknown(
        state_dict, {anatomy.component_of[key] for key in layers}, "that ComfyUI takes these layers quantized", report
    )
    return layers
