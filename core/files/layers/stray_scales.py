"""fp8 codes whose scales are not in their file. Taken for weights, they are thousands of times too large."""

from collections.abc import Mapping
from pathlib import Path

import torch

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import counted, some
from ...engine import Step, stream
from ...engine.bits import peak
from ...model.dtypes import FP32
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor, PlainTensor
from ...quant.names import LEGACY_PARTS, SCALE, SCALE_NAMES
from ..containers import read_file

_SAMPLED_LAYERS = 8


def find_scale_file(entry: Path) -> SourceFile | None:
    """Tencent's releases keep the scales of NAME.pt in NAME_map.pt."""
    paths = (entry.with_name(f"{entry.stem}_map{suffix}") for suffix in (entry.suffix, ".pt", ".safetensors"))
    return next((SourceFile.at(path) for path in paths if path.is_file()), None)


def scales_from(file: SourceFile, tensors: Mapping[str, PlainTensor], report: Report) -> dict[str, PlainTensor]:
    """Each under the key that it would have beside its codes."""
    layers = [key.removesuffix(".weight") for key, it in tensors.items() if key.endswith(".weight") and _is_fp8(it)]
    layers = [layer for layer in layers if not any(f"{layer}.{name}" in tensors for name in SCALE_NAMES)]
    if not layers:
        return {}
    scales = {key.removesuffix(".weight"): it for key, it in read_file(file).tensors.items() if it.numel == 1}
    if lacking := [layer for layer in layers if layer not in scales]:
        raise WeightloomError(
            f"{file.path} should hold the scales of the model beside it, but has none for {some(lacking)}. "
            "Download both files from one release, or move this one away if it is something else."
        )
    report.add("Scales", f"{counted(len(layers), 'layer')}, from {file.path.name}")
    return {f"{layer}.{LEGACY_PARTS[SCALE]}": PlainTensor((), FP32, scales[layer].values) for layer in layers}


def warn_of_lost_scales(state_dict: StateDict, report: Report) -> None:
    """Scaling takes every layer to its type's limit, which no real weights reach. A few layers are enough to tell."""
    tensors, anatomy = state_dict.tensors, state_dict.anatomy
    plain = [key for key, tensor in tensors.items() if _is_fp8(tensor) and key in anatomy.matrices]
    plain = [key for key in plain if key in anatomy.linear] or plain
    sample = sorted(plain[:: max(1, len(plain) // _SAMPLED_LAYERS)], key=lambda key: tensors[key].numel)
    if sample and all(_reaches_its_limit(tensors[key].data_steps[""]) for key in sample):
        report.warn(
            f"The fp8 layers of {state_dict.name} look scaled, but it has no scales, so its weights are far too large. "
            "If it came with a file whose name ends in `_map`, put that beside it. Otherwise use another release."
        )


def _is_fp8(tensor: LazyTensor) -> bool:
    return isinstance(tensor, PlainTensor) and tensor.dtype.is_real and tensor.dtype.bits == 8


def _reaches_its_limit(codes: Step) -> bool:
    peaks: list[float] = []
    stream({codes.origin: codes}, lambda key, start, chunk: peaks.append(peak(chunk)), workers=1)
    return torch.finfo(codes.dtype).max in peaks
