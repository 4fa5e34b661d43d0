from collections.abc import Callable
from functools import partial

import torch

from ..dtypes import E4M3, E5M2, FP32, DType
from ..errors import WeightloomError
from ..families import InComfy
from ..formats.quantized.names import FULL_PRECISION, SCALE, TAG_FORMATS
from ..report import Report
from ..selector import select_weights
from ..state_dict import StateDict
from ..steps.rounding import Round
from ..steps.scales import DivideByScale, TensorScale
from ..tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..wording import counted, require_choice, some
from .cast import narrow_default, report_size
from .loadability import comfy_warnings


def _scaled_fp8(dtype: DType, tensor: LazyTensor, label: str) -> QuantizedTensor:
    limit = torch.finfo(dtype.carrier).max
    # The scale needs the whole tensor in memory, so give it the stored form where there is one: it is smaller.
    scale = TensorScale(tensor.data if isinstance(tensor, PlainTensor) else tensor.values, limit, label)
    codes = Round(DivideByScale(tensor.values, scale, limit, label), dtype.carrier, label)
    return QuantizedTensor(
        tensor.shape,
        f"{dtype.name}_scaled",
        PlainTensor(tensor.shape, dtype, codes),
        {SCALE: PlainTensor((), FP32, scale)},
        # Otherwise some GPUs also round the activations to fp8, with a scale that nobody calibrated.
        {"format": TAG_FORMATS[dtype], FULL_PRECISION: True},
        SCALE,
    )


FORMATS: dict[str, Callable[[LazyTensor, str], QuantizedTensor]] = {
    "fp8_e4m3fn_scaled": partial(_scaled_fp8, E4M3),
    "fp8_e5m2_scaled": partial(_scaled_fp8, E5M2),
}


def quantize(
    state_dict: StateDict, format: str = "fp8_e4m3fn_scaled", keys: str = "", *, label: str = "Quantize"
) -> StateDict:
    """Store linear layers as codes with scales. Only weights whose scales ComfyUI honours are touched."""
    require_choice("format", format, FORMATS)
    report = Report()
    layers = quantizable(state_dict, keys, report)
    tensors = dict(state_dict.tensors)
    changed = [key for key in layers if tensors[key].encoding != format]
    for key in changed:
        tensors[key] = FORMATS[format](tensors[key], label)

    already = f", {len(layers) - len(changed):,} of them already {format}" if len(changed) < len(layers) else ""
    report.rows[:0] = [
        ("Quantized", f"{counted(len(changed), 'layer')} to {format}"),
        ("Copied", counted(len(tensors) - len(changed), "tensor") + already),
    ]
    result = state_dict.edited(report, tensors=tensors)
    report_size(report, state_dict, result)
    report.warnings += comfy_warnings(result)
    return result


def quantizable(state_dict: StateDict, keys: str, report: Report) -> list[str]:
    anatomy = state_dict.anatomy
    layers: list[str] = []
    spared: list[str] = []
    for key in select_weights(state_dict, keys, narrow_default(state_dict)):
        family = anatomy.component_of[key].family
        if family.in_comfy is InComfy.CONVERTS:
            remedy = "Put To Comfy Keys before this node" if family.spelling else "Start from its single-file release"
            raise WeightloomError(
                f"{state_dict.name} is {family}. ComfyUI would rename its keys and lose the scales, which ruins "
                f"the model. {remedy}, or use Cast for plain fp8."
            )
        fits = key in anatomy.matrices and key.endswith(".weight") and family.honours_scales
        (layers if fits else spared).append(key)
    if not layers:
        raise WeightloomError(
            f"ComfyUI would ignore a scale on every selected tensor of {state_dict.name} ({some(spared)}). It honours "
            "them on the linear layers of diffusion models, T5 and language models. Change `keys`, or use Cast."
        )
    if spared:
        report.add("Spared", f"{counted(len(spared), 'tensor')} whose scale ComfyUI would ignore: {some(spared, 2)}")
    return layers
