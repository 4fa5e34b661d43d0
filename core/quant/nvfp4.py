"""4-bit floats, with an fp8 scale for each run of 16 and one for the layer. The bytes are comfy-kitchen's.

NVIDIA's ModelOpt writes the same keys, but with the first code in the low bits and the scales in plain order.
"""

from dataclasses import replace
from functools import cache, partial

import torch

from ..engine import Step
from ..model.dtypes import E4M3, FP32, UINT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Function, Scales
from ..steps.rounding import Correlations
from ..steps.rounding.grids import E4M3_GRID, NumberGrid
from ..steps.scales import TensorScale
from .format import Fit, Format, Weights
from .inputs import TO_NVFP4
from .names import CODES, COLUMN_SCALES, SCALE, TENSOR_SCALE
from .scales import aligned, peaks, scales_of
from .stored import StoredLayer
from .tiles import is_in_plain_order, tiled, tiled_size, times_run_scales, untiled

_RUN = 16
_E2M1_GRID = NumberGrid(0.5, 0.5, 6)
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class NvFp4(Format):
    name = "nvfp4"
    aliases = ("fp4",)
    code_dtype = torch.float32
    multiples = (16, 16)
    changes_width = True
    input_rounding = TO_NVFP4

    def __init__(self, column_scales: PlainTensor | None = None) -> None:
        """In an AWQ release, ComfyUI multiplies a layer's input by `column_scales`."""
        self._column_scales = column_scales

    def prepared(self, values: Step) -> Step:
        return _by_column(torch.div, values, self._column_scales)

    def prepared_inputs(self, inputs: Correlations) -> Correlations:
        scaled = partial(_by_column, torch.mul, scales=self._column_scales)
        return Correlations(scaled(scaled(inputs.diagonal)), scaled(inputs.directions), scaled(inputs.held_out))

    def fit(self, weights: Weights) -> Fit:
        values, label = weights.compact, weights.rounding.label
        old_scale = scales_of(weights.source, (self.name,), (TENSOR_SCALE,))
        scale: Step = TensorScale(values, E4M3_GRID.limit * _E2M1_GRID.limit, label)
        if old_scale:  # then each run finds its old scale again, too
            scale = aligned(scale, old_scale, label)

        def scales_for(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
            needed = (peaks(runs) / _E2M1_GRID.limit / scale).clamp(max=E4M3_GRID.limit)
            if weights.must_cover_peaks and not old_scale:
                spacing = torch.from_numpy(E4M3_GRID.spacing(needed.numpy()))
                return (needed / spacing).ceil() * spacing
            return needed

        relative = Blockwise(scales_for, [values], values.numel // _RUN, 1, label, E4M3.carrier, [scale])
        parts = {TENSOR_SCALE: PlainTensor((), FP32, scale), SCALE: tiled(relative, weights.tensor.rows)}
        if self._column_scales:
            parts[COLUMN_SCALES] = self._column_scales
        return Fit(_E2M1_GRID, _run_scales(relative, scale), parts)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        def two_to_a_byte(pairs: torch.Tensor) -> torch.Tensor:
            doubled = (2 * pairs.abs()).to(torch.uint8)  # 0, 1, 2, 3, 4, 6, 8 and 12 become 0 to 7
            nibbles = doubled.clamp(max=4) + (doubled.clamp(4, 10) - 4) // 2 + 8 * pairs.signbit().to(torch.uint8)
            return 16 * nibbles[:, 0] + nibbles[:, 1]

        packed = Blockwise(two_to_a_byte, [codes], codes.numel // 2, 1, codes.origin, torch.uint8)
        stored = PlainTensor((shape[0], shape[1] // 2), UINT8, packed)
        return QuantizedTensor(shape, self.name, stored, fit.parts, {"format": self.name}, partial(_decode, False))

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        is_untagged = stored.tag is None and stored.codes.dtype is UINT8
        if not (is_untagged or stored.fields.get("format") == self.name) or len(stored.codes.shape) != 2:
            return None
        rows, pairs = stored.codes.shape
        shape = (rows, 2 * pairs)

        def has_scales(count: int) -> bool:
            sizes = {CODES: (8, rows * pairs), SCALE: (8, count), TENSOR_SCALE: (32, 1)}
            if (columns := stored.parts.get(COLUMN_SCALES)) and columns.dtype.is_real:
                sizes[COLUMN_SCALES] = (columns.dtype.bits, shape[1])
            return rows * pairs > 0 and shape[1] % _RUN == 0 and stored.has_sizes(sizes)

        may_be_tiled = self.fits(shape) and has_scales(tiled_size(shape, _RUN))
        if is_untagged and has_scales(rows * shape[1] // _RUN):
            is_declared = "modelopt" in str(stored.settings).lower()
            if is_declared or not may_be_tiled or is_in_plain_order(stored.parts[SCALE], rows):
                return stored.read_as(self.name, shape, partial(_decode, True))
        if not may_be_tiled or (is_untagged and stored.settings is not None):
            return None
        return replace(
            stored.read_as(self.name, shape, partial(_decode, False)), tag=stored.tag or {"format": self.name}
        )

    def like(self, layer: QuantizedTensor) -> Format:
        return NvFp4(layer.parts.get(COLUMN_SCALES))


def _decode(is_modelopt: bool, tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor) -> torch.Tensor:
        return torch.embedding(_e2m1_pairs(is_modelopt), codes.view(torch.uint8).int())

    codes = tensor.codes.data
    relative = tensor.parts[SCALE].data if is_modelopt else untiled(tensor, _RUN)
    scales = _run_scales(relative, tensor.parts[TENSOR_SCALE].values)
    values = times_run_scales(Blockwise(unpack, [codes], codes.numel, 2, codes.origin), scales)
    return _by_column(torch.mul, values, tensor.parts.get(COLUMN_SCALES))


def _by_column(function: Function, values: Step, scales: PlainTensor | None) -> Step:
    if scales is None:
        return values
    return Blockwise(
        function, [values], values.numel // scales.numel, scales.numel, values.origin, whole=[scales.values]
    )


def _run_scales(relative: Step, tensor_scale: Step) -> Step:
    def product(relative: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return relative.view(E4M3.carrier).float() * scale

    return Scales(product, [relative], relative.numel, relative.origin, [tensor_scale])


@cache
def _e2m1_pairs(is_low_first: bool) -> torch.Tensor:
    """The two values in each byte."""
    values = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device="cpu")
    pairs = torch.cartesian_prod(*[torch.cat([values, -values])] * 2)
    return pairs.flip(1) if is_low_first else pairs
