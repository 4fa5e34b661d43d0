"""4-bit floats, with an fp8 scale for each run of 16 and one for the layer. The bytes are comfy-kitchen's."""

from functools import cache

import torch

from ..engine import Step
from ..model.dtypes import E4M3, FP32, UINT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Scales
from ..steps.grids import E2M1_GRID, E4M3_GRID
from ..steps.neighbours import Rounding
from ..steps.scales import TensorScale
from ..steps.snapping import Snap
from .codec import Codec, StoredLayer
from .names import CODES, SCALE, TENSOR_SCALE
from .scales import aligned, narrowest, peaks, scales_of, source_of
from .tiles import tiled, tiled_size, times_run_scales, untiled

_RUN = 16
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _run_scales(block_scales: Step, tensor_scale: Step) -> Step:
    def product(blocks: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        return blocks.view(E4M3.carrier).float() * scale

    return Scales(product, [block_scales], block_scales.numel, block_scales.origin, [tensor_scale])


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    (rows, columns), stored, label = tensor.shape, narrowest(tensor), rounding.label
    old_scale = scales_of(source_of(tensor, rounding), ("nvfp4",), (TENSOR_SCALE,))
    scale: Step = TensorScale(stored, E4M3_GRID.limit * E2M1_GRID.limit, label)
    if old_scale:  # then each block finds its old scale again, too
        scale = aligned(scale, old_scale, label)

    def scales_for(runs: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
        needed = (peaks(runs) / E2M1_GRID.limit / scale).clamp(max=E4M3_GRID.limit)
        if rounding.mode == "stochastic" and not old_scale:  # a scale that is rounded down would cut the peak off
            spacing = torch.from_numpy(E4M3_GRID.spacing(needed.numpy()))
            return (needed / spacing).ceil() * spacing
        return needed

    def pack(pairs: torch.Tensor) -> torch.Tensor:
        doubled = (2 * pairs.abs()).to(torch.uint8)  # 0, 1, 2, 3, 4, 6, 8 and 12 become 0 to 7
        codes = doubled.clamp(max=4) + (doubled.clamp(4, 10) - 4) // 2 + 8 * pairs.signbit().to(torch.uint8)
        return 16 * codes[:, 0] + codes[:, 1]

    blocks = Blockwise(scales_for, [stored], tensor.numel // _RUN, 1, label, E4M3.carrier, [scale])
    snapped = Snap(tensor.values, tensor.unedited, E2M1_GRID, rounding, _run_scales(blocks, scale))
    codes = PlainTensor(
        (rows, columns // 2), UINT8, Blockwise(pack, [snapped], tensor.numel // 2, 1, label, torch.uint8)
    )
    parts = {TENSOR_SCALE: PlainTensor((), FP32, scale), SCALE: tiled(blocks, rows)}
    return QuantizedTensor(tensor.shape, "nvfp4", codes, parts, {"format": "nvfp4"}, decode)


@cache
def _e2m1_pairs() -> torch.Tensor:
    """The two values in each byte."""
    values = torch.tensor(_E2M1_VALUES, dtype=torch.float32, device="cpu")
    return torch.cartesian_prod(*[torch.cat([values, -values])] * 2)


def decode(tensor: QuantizedTensor) -> Step:
    def unpack(codes: torch.Tensor) -> torch.Tensor:
        return torch.embedding(_e2m1_pairs(), codes.view(torch.uint8).int())

    codes = tensor.codes.data
    scales = _run_scales(untiled(tensor, _RUN), tensor.parts[TENSOR_SCALE].values)
    return times_run_scales(Blockwise(unpack, [codes], codes.numel, 2, codes.origin), scales)


def recognise(stored: StoredLayer) -> QuantizedTensor | None:
    if stored.fields.get("format") != CODEC.name or len(stored.codes.shape) != 2:
        return None
    rows, pairs = stored.codes.shape
    shape = (rows, 2 * pairs)
    sizes = {CODES: (8, rows * pairs), SCALE: (8, tiled_size(shape, _RUN)), TENSOR_SCALE: (32, 1)}
    return stored.read_as(CODEC.name, shape, decode) if CODEC.fits(shape) and stored.has_sizes(sizes) else None


CODEC = Codec("nvfp4", encode, recognise, multiples=(16, 16), packs=True)
