"""4-bit floats, with an fp8 scale for each run of 16 and one for the layer. The bytes are comfy-kitchen's."""

from functools import cache

import torch

from ..engine import Step
from ..model.dtypes import E4M3, FP32, UINT8
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Scales
from ..steps.rounding.grids import E4M3_GRID, NumberGrid
from ..steps.scales import TensorScale
from .format import Fit, Format, Weights
from .names import CODES, SCALE, TENSOR_SCALE
from .scales import aligned, peaks, scales_of
from .stored import StoredLayer
from .tiles import tiled, tiled_size, times_run_scales, untiled

_RUN = 16
_E2M1_GRID = NumberGrid(0.5, 0.5, 6)
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class NvFp4(Format):
    name = "nvfp4"
    code_dtype = torch.float32
    multiples = (16, 16)
    changes_width = True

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
        return Fit(_E2M1_GRID, _run_scales(relative, scale), parts)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        def two_to_a_byte(pairs: torch.Tensor) -> torch.Tensor:
            doubled = (2 * pairs.abs()).to(torch.uint8)  # 0, 1, 2, 3, 4, 6, 8 and 12 become 0 to 7
            nibbles = doubled.clamp(max=4) + (doubled.clamp(4, 10) - 4) // 2 + 8 * pairs.signbit().to(torch.uint8)
            return 16 * nibbles[:, 0] + nibbles[:, 1]

        packed = Blockwise(two_to_a_byte, [codes], codes.numel // 2, 1, codes.origin, torch.uint8)
        stored = PlainTensor((shape[0], shape[1] // 2), UINT8, packed)
        return QuantizedTensor(shape, self.name, stored, fit.parts, {"format": self.name}, _decode)

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        if stored.fields.get("format") != self.name or len(stored.codes.shape) != 2:
            return None
        rows, pairs = stored.codes.shape
        shape = (rows, 2 * pairs)
        sizes = {CODES: (8, rows * pairs), SCALE: (8, tiled_size(shape, _RUN)), TENSOR_SCALE: (32, 1)}
        return stored.read_as(self.name, shape, _decode) if self.fits(shape) and stored.has_sizes(sizes) else None


def _decode(tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor) -> torch.Tensor:
        return torch.embedding(_e2m1_pairs(), codes.view(torch.uint8).int())

    codes = tensor.codes.data
    scales = _run_scales(untiled(tensor, _RUN), tensor.parts[TENSOR_SCALE].values)
    return times_run_scales(Blockwise(unpack, [codes], codes.numel, 2, codes.origin), scales)


def _run_scales(relative: Step, tensor_scale: Step) -> Step:
    def product(relative: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return relative.view(E4M3.carrier).float() * scale

    return Scales(product, [relative], relative.numel, relative.origin, [tensor_scale])


@cache
def _e2m1_pairs() -> torch.Tensor:
    """The two values in each byte."""
    values = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device="cpu")
    return torch.cartesian_prod(*[torch.cat([values, -values])] * 2)
