"""fp8 codes with one scale for the layer."""

import torch

from ..engine import Step
from ..model.dtypes import E4M3, E5M2, FP32, DType
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.rounding.grids import NumberGrid
from ..steps.scales import TensorScale
from .format import Fit, Format, Weights
from .inputs import TO_FP8
from .names import FULL_PRECISION, SCALE, TAG_FORMATS
from .scaled import recognise_scaled, times_scales
from .scales import aligned, scales_of
from .stored import StoredLayer


class ScaledFp8(Format):
    def __init__(self, dtype: DType) -> None:
        self.name, self.code_dtype, self._dtype = f"{dtype.name}_scaled", dtype.carrier, dtype
        if dtype is E4M3:  # no card multiplies e5m2 by e5m2
            self.aliases, self.is_legacy, self.input_rounding = ("fp8", "fp8_scaled", "fp8_e4m3_scaled"), True, TO_FP8

    def fit(self, weights: Weights) -> Fit:
        tensor, label, grid = weights.tensor, weights.rounding.label, NumberGrid.within(self.code_dtype)
        source = tensor if tensor.encoding == self.name else weights.source
        old_scale = scales_of(source, (f"{E4M3.name}_scaled", f"{E5M2.name}_scaled"))
        if source and source.encoding in (E4M3.name, E5M2.name, "mxfp8"):
            old_scale = PlainTensor.of(torch.ones(1), label).data
        if old_scale and tensor.encoding in (self.name, self._dtype.name):
            return Fit(grid, old_scale, codes=tensor.data_steps[""])
        scale = TensorScale(weights.compact, grid.limit, label)
        return Fit(grid, aligned(scale, old_scale, label) if old_scale else scale)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        # Without that field, some GPUs also round the activations to fp8, with a scale that nobody calibrated.
        tag = {"format": TAG_FORMATS[self._dtype], FULL_PRECISION: True}
        parts = {SCALE: PlainTensor((), FP32, fit.scales)}
        return QuantizedTensor(shape, self.name, PlainTensor(shape, self._dtype, codes), parts, tag, times_scales)

    def recognise(self, stored: StoredLayer) -> LazyTensor | None:
        return recognise_scaled(stored)
