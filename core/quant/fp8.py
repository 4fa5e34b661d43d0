"""fp8 codes with one scale for the layer."""

from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import E4M3, E5M2, FP32, DType
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.grids import Grid
from ..steps.neighbours import Rounding
from ..steps.scales import ScaledCodes, TensorScale
from ..steps.snapping import Snap
from .codec import Codec
from .names import FULL_PRECISION, SCALE, TAG_FORMATS
from .scaled import recognise_scaled, times_scales
from .scales import aligned, narrowest, scales_of, source_of


def encode(dtype: DType, tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    limit, label, name = torch.finfo(dtype.carrier).max, rounding.label, f"{dtype.name}_scaled"
    source = tensor if tensor.encoding == name else source_of(tensor, rounding)
    old_scale = scales_of(source, (f"{E4M3.name}_scaled", f"{E5M2.name}_scaled"))
    if source and source.encoding in (E4M3.name, E5M2.name, "mxfp8"):
        old_scale = PlainTensor.of(torch.ones(1), label).data

    scale: Step = TensorScale(narrowest(tensor), limit, label)
    codes: Step
    if old_scale and tensor.encoding in (name, dtype.name):  # its codes will do
        scale, codes = old_scale, tensor.data_steps[""]
    elif old_scale or tensor.unedited or rounding.mode == "stochastic":
        scale = aligned(scale, old_scale, label) if old_scale else scale
        codes = Snap(tensor.values, tensor.unedited, Grid.of(dtype.carrier, limit), rounding, scale, dtype.carrier)
    else:
        codes = ScaledCodes(tensor.values, scale, dtype.carrier, label)
    return QuantizedTensor(
        tensor.shape,
        name,
        PlainTensor(tensor.shape, dtype, codes),
        {SCALE: PlainTensor((), FP32, scale)},
        # Otherwise some GPUs also round the activations to fp8, with a scale that nobody calibrated.
        {"format": TAG_FORMATS[dtype], FULL_PRECISION: True},
        times_scales,
    )


E4M3_CODEC = Codec("fp8_e4m3fn_scaled", partial(encode, E4M3), recognise_scaled, is_legacy=True)
E5M2_CODEC = Codec("fp8_e5m2_scaled", partial(encode, E5M2), recognise_scaled)
