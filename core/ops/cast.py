from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..basics.report import Report
from ..basics.wording import counted, require_choice, size_text
from ..engine.bits import FLOATS
from ..files.containers.container import Container
from ..model.config import read_config, with_config
from ..model.dtypes import BF16, BY_NAME, DType
from ..model.selector import select_weights
from ..model.state_dict import StateDict
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.non_finite import WithoutNonFinite
from ..steps.rounding import ROUNDINGS, Rounding, rounded_to

CAST_DTYPES = ("bf16", "fp32", "fp16", "fp8_e4m3fn", "fp8_e5m2")


def cast(
    state_dict: StateDict,
    dtype: str = "bf16",
    keys: str = "",
    dequantize: bool = False,
    rounding: str = "auto",
    replace_nan: bool = False,
    *,
    label: str = "Cast",
) -> StateDict:
    """Round the selected weights to a plain dtype. For fp8, `keys` defaults to the linear layers in blocks."""
    require_choice("dtype", dtype, CAST_DTYPES)
    require_choice("rounding", rounding, ROUNDINGS)
    target = BY_NAME[dtype]
    tensors = dict(state_dict.tensors)
    for key in select_weights(state_dict, keys) if replace_nan else ():
        tensors[key] = _without_non_finite(tensors[key], key, dequantize, label)
    outcomes: Counter[str] = Counter()
    for key in select_weights(state_dict, keys, narrow_default(state_dict) if target.bits == 8 else "*"):
        tensor = tensors[key]
        if isinstance(tensor, QuantizedTensor) and not dequantize:
            outcomes["quantized"] += 1
        elif isinstance(tensor, PlainTensor) and tensor.dtype is target and tensor.is_rounded:
            outcomes["already"] += 1
        else:
            tensors[key] = rounded(tensor, target, Rounding(rounding, key, label))
            outcomes["cast"] += 1

    report = Report([("Cast", f"{counted(outcomes['cast'], 'tensor')} to {dtype}")])
    already = f", {outcomes['already']:,} of them already {dtype}" if outcomes["already"] else ""
    report.add("Copied", counted(len(tensors) - outcomes["cast"], "tensor") + already)
    if outcomes["quantized"]:
        report.warn(f"{counted(outcomes['quantized'], 'quantized layer')} passed through. `dequantize` casts them too.")
    if outcomes["quantized"] and replace_nan:
        report.warn(
            "NaN in the scales of quantized layers, and anywhere in a GGUF's, is only replaced with `dequantize`."
        )
    config = read_config(state_dict)
    if target.bits > 8 and all(tensors[key].encoding == dtype for key in state_dict.anatomy.learned):
        config |= {field: target.torch_name for field in ("dtype", "torch_dtype") if field in config}
    side_files = with_config(state_dict, config)
    result = state_dict.edited(report, tensors=tensors, side_files=side_files, after="Cast")
    report_size(report, state_dict, result)
    return result


def _without_non_finite(tensor: LazyTensor, key: str, dequantize: bool, label: str) -> LazyTensor:
    def mended(plain: PlainTensor) -> PlainTensor:
        return replace(plain, data=WithoutNonFinite(plain.data, key, label)) if plain.data.dtype in FLOATS else plain

    if isinstance(tensor, PlainTensor):
        return mended(tensor)
    assert isinstance(tensor, QuantizedTensor)
    layer = replace(tensor, codes=mended(tensor.codes))  # widening would make a number of fp8's NaN
    return replace(mended(layer.with_values(layer.values)), is_edited=False) if dequantize else layer


def widened_for(container: Container[Any], tensors: Mapping[str, LazyTensor], label: str) -> dict[str, LazyTensor]:
    """The quantized tensors that the container cannot hold or ComfyUI cannot read, decoded to bf16."""
    return {
        key: rounded(tensor, BF16, Rounding("auto", key, label))
        for key, tensor in tensors.items()
        if isinstance(tensor, QuantizedTensor)
        and (not container.holds(tensor) or (tensor.is_foreign and tensor.decode))
    }


def rounded(tensor: LazyTensor, dtype: DType, rounding: Rounding) -> PlainTensor:
    data = rounded_to(dtype.carrier, tensor.values, tensor.unedited, rounding)
    result = PlainTensor(tensor.shape, dtype, data, rounded_from=tensor.exact)
    if dtype.bits <= 8:
        return result
    return replace(result, made_from=tensor.narrow_source, is_edited=tensor.unedited is not None)


def unrounded(state_dict: StateDict) -> StateDict:
    """The state dict as it would be without this graph's last Casts and Quantizes."""
    return replace(state_dict, tensors={key: tensor.exact for key, tensor in state_dict.tensors.items()})


def narrow_default(state_dict: StateDict) -> str:
    """The selector for the tensors that go to 8 bits when `keys` is empty."""
    return "@diffusion @linear" if state_dict.anatomy.of_kind("diffusion") else "@linear"


def report_size(report: Report, before: StateDict, after: StateDict) -> None:
    report.add("Size", f"{size_text(before.nbytes)} -> {size_text(after.nbytes)}")
