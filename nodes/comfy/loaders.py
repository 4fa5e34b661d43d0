"""State dicts into ComfyUI's own loaders. They get fresh tensors, which they may keep or overwrite."""

from typing import Any

import comfy.sd
import comfy.utils
import torch

from ...core import Report, StateDict, WeightloomError, to_tensors
from ...core.dtypes import E4M3
from ...core.tensor import QuantizedTensor
from ...core.wording import counted, some
from .. import host
from .detection import detect, diffusion_model, supported


def load_model(state_dict: StateDict, label: str, report: Report | None = None, disable_dynamic: bool = False) -> Any:
    report = report or Report()
    detected, model = detect(state_dict), diffusion_model(state_dict)
    report.add("Loaded as", detected.name)
    if unused := [key for key in detected.unused if key not in model.anatomy.markers]:
        report.warn(f"ComfyUI does not use {counted(len(unused), 'tensor')}: {some(unused)}.")
    if detected.defaulted:
        report.add("Defaults for", some(detected.defaulted))

    load = comfy.sd.load_diffusion_model_state_dict
    options = supported(load, metadata=dict(model.metadata), disable_dynamic=disable_dynamic)
    patcher = load(_computed(model, label, report), model_options={}, **options)
    patcher.cached_patcher_init = (load_model, (state_dict, label))  # how deep clones are made
    return patcher


def _computed(state_dict: StateDict, label: str, report: Report) -> dict[str, torch.Tensor]:
    reads_tags = hasattr(comfy.utils, "convert_old_quants")
    for key, tensor in state_dict.tensors.items():
        if isinstance(tensor, QuantizedTensor) and (
            tensor.tag is None or not (reads_tags or tensor.format == f"{E4M3.name}_scaled")
        ):
            raise WeightloomError(
                f"{key} of {state_dict.name} is {tensor.format}, which this ComfyUI cannot load. "
                "Quantize it to fp8_e4m3fn_scaled, or Cast it with `dequantize`."
            )
    with host.current().progress(label) as progress:
        return to_tensors(state_dict, report=report, progress=progress)
