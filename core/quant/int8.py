"""int8 codes with a scale for each row."""

from functools import partial

from ..engine import Step
from ..model.dtypes import FP32, INT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.rounding.grids import INT8_GRID
from .format import Fit, Format, Weights
from .inputs import to_integers
from .names import SCALE, TAG_FORMATS
from .scaled import recognise_scaled, times_scales
from .scales import row_scales, scales_of
from .stored import StoredLayer


class Int8PerRow(Format):
    name = "int8_per_row"
    aliases = ("int8_rowwise",)
    multiples = (4, 4)  # or it cannot multiply on CUDA
    input_rounding = to_integers(127)

    def fit(self, weights: Weights) -> Fit:
        if own := scales_of(weights.tensor, (self.name,)):  # only its spelling changes
            return Fit(INT8_GRID, own, codes=weights.tensor.data_steps[""])
        return Fit(INT8_GRID, row_scales(weights, INT8_GRID.limit, (self.name, "int8_scaled")))

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        parts = {SCALE: PlainTensor((shape[0], 1), FP32, fit.scales)}
        tag = {"format": TAG_FORMATS[INT8]}
        decode = partial(times_scales, tile=(1, shape[1]))
        return QuantizedTensor(shape, self.name, PlainTensor(shape, INT8, codes), parts, tag, decode)

    def recognise(self, stored: StoredLayer) -> LazyTensor | None:
        return recognise_scaled(stored)
