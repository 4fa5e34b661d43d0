"""Putting back the shapes that ggml's tools change. The values keep their order, so only the header is affected."""

from collections.abc import Mapping
from dataclasses import replace

from ....basics.report import Report
from ....basics.wording import counted, some
from ....families.ranks import LINEAR_IN_LATER_UNETS, WITHOUT_BIAS, ranks_in
from ....model.anatomy import Anatomy
from ....model.tensor import LazyTensor, QuantizedTensor

Shape = tuple[int, ...]
Tensors = Mapping[str, LazyTensor]


def with_comfy_shapes(tensors: Tensors, is_from_sd_cpp: bool, report: Report) -> dict[str, LazyTensor]:
    result = _reshaped(tensors, _told_by_biases(tensors))  # first, since some families are told by these shapes
    result = _reshaped(result, _told_by_families(result, is_from_sd_cpp))
    if changed := [key for key, it in result.items() if it is not tensors[key]]:
        report.add("Reshaped", f"{counted(len(changed), 'tensor')}, as ComfyUI needs them: {some(changed, 2)}")
    return result


def _reshaped(tensors: Tensors, shapes: Mapping[str, Shape]) -> dict[str, LazyTensor]:
    result = dict(tensors)
    for key, shape in shapes.items():
        tensor = tensors[key]
        if isinstance(tensor, QuantizedTensor) and tensor.codes.shape == tensor.shape != shape:
            tensor = replace(tensor, codes=replace(tensor.codes, shape=shape))
        result[key] = tensor if tensor.shape == shape else replace(tensor, shape=shape)
    return result


def _told_by_biases(tensors: Tensors) -> dict[str, Shape]:
    """Infer shapes from biases. ggml folds a 3-D convolution into four dimensions, and drops a leading size of 1."""
    single_rows: dict[str, Shape] = {}
    folded: dict[str, Shape] = {}
    for key, tensor in tensors.items():
        if not (key.endswith(".weight") and tensor.shape and tensor.numel):
            continue
        first, *rest = tensor.shape
        bias = tensors.get(key.removesuffix("weight") + "bias")
        channels = next((count for end, count in WITHOUT_BIAS.items() if key.endswith(end)), 1)
        rows = bias.numel if bias and len(bias.shape) == 1 else first // channels
        if rows == 1 and first > 1 and len(rest) < 3:
            single_rows[key] = (1, *tensor.shape)
        elif len(rest) == 3 and 0 < rows < first and first % rows == 0:
            folded[key] = (rows, first // rows, *rest)
    # A transposed 2-D convolution has its rows second. So has a folded one that is as many frames deep as it has rows.
    is_video = any(shape[0] != shape[2] for shape in folded.values())
    return single_rows | (folded if is_video else {})


def _told_by_families(tensors: Tensors, is_from_sd_cpp: bool) -> dict[str, Shape]:
    shapes = {}
    for component in Anatomy(tensors).components:
        family = component.family
        if not family.is_known or component.kind == "lora":
            continue
        ranks = ranks_in(family)
        is_later_unet = family.is_a("sd") and family.id != "sd"
        for key in component.keys:
            shape, name = tensors[key].shape, component.bare(key)
            rank = next((rank for pattern, rank in ranks if pattern.search(name)), len(shape))
            if rank > len(shape):
                shapes[key] = (1,) * (rank - len(shape)) + shape
            elif rank == 0 and shape == (1,):
                shapes[key] = ()
            elif is_from_sd_cpp and is_later_unet and shape[2:] == (1, 1) and LINEAR_IN_LATER_UNETS.search(name):
                shapes[key] = shape[:2]
    return shapes
