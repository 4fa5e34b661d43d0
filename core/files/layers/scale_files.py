"""The scales of fp8 codes that a release keeps in a second file."""

from collections.abc import Mapping
from pathlib import Path

from ...basics.errors import WeightloomError
from ...basics.report import Report
from ...basics.source_file import SourceFile
from ...basics.wording import counted, some
from ...model.dtypes import FP32
from ...model.tensor import LazyTensor, PlainTensor
from ...quant.names import LEGACY_PARTS, SCALE, SCALE_NAMES
from ..containers import read_file


def find_scale_file(entry: Path) -> SourceFile | None:
    """Tencent's releases keep the scales of NAME.pt in NAME_map.pt."""
    paths = (entry.with_name(f"{entry.stem}_map{suffix}") for suffix in (entry.suffix, ".pt", ".safetensors"))
    return next((SourceFile.at(path) for path in paths if path.is_file()), None)


def scales_from(file: SourceFile, tensors: Mapping[str, PlainTensor], report: Report) -> dict[str, PlainTensor]:
    """Read the scales from their file, each under the key that it would have beside its codes."""
    layers = [key.removesuffix(".weight") for key, it in tensors.items() if key.endswith(".weight") and is_fp8(it)]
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


def is_fp8(tensor: LazyTensor) -> bool:
    return isinstance(tensor, PlainTensor) and tensor.dtype.is_real and tensor.dtype.bits == 8
