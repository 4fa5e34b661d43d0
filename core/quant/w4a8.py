"""4-bit codes for 16 levels, after a rotation. An fp8 scale for each run makes int8 of them, and a row's scale values.

The layout is comfy-kitchen's.
"""

from functools import partial

import numpy as np
import torch

from ..engine import Step, Workspace
from ..model.dtypes import E4M3, FP32, INT8
from ..model.tensor import LazyTensor, PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Sectioned
from ..steps.grids import E4M3_GRID, INT8_GRID
from ..steps.neighbours import SECTION, Chooser, Rounding, Section
from ..steps.pieces import Viewed
from ..steps.rounding import finite_peak
from ..steps.scales import MultiplyByScales
from ..steps.snapping import divided
from .codec import Codec, StoredLayer
from .names import CODES
from .rotation import GROUP, GROUPS, rotated
from .scales import keeps_its_grid, source_of

_RUN = 16
_RUN_SCALE, _ROW_SCALE, _CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
# The best levels for runs of 16 Gaussian values over their peak, by Lloyd's method. The rotation makes them Gaussian.
_UPPER_LEVELS = (0.052, 0.156, 0.264, 0.378, 0.502, 0.639, 0.795, 0.981)
_LEVELS = (*(-level for level in reversed(_UPPER_LEVELS)), *_UPPER_LEVELS)
_HEADROOM = 1.07  # for a scale that fp8 rounds down
_PEAK_SHARES = (1.0, 0.92, 1.08)  # where a run's search starts


def encode(tensor: LazyTensor, rounding: Rounding) -> QuantizedTensor:
    (rows, columns), label, runs = tensor.shape, rounding.label, tensor.shape[1] // _RUN
    inputs = [rotated(it) for it in (tensor.values, tensor.unedited) if it]
    codebook = PlainTensor.of(torch.tensor(_LEVELS, dtype=torch.float32, device="cpu"), label)
    old: list[Step] = []
    source = source_of(tensor, rounding)
    if tensor.unedited and isinstance(source, QuantizedTensor) and _is_like_ours(source):
        old, codebook = [_run_scales(source), source.parts[_ROW_SCALE].values], source.parts[_CODEBOOK]

    whole = [codebook.values]
    scales = Blockwise(
        partial(_scales, rounding.mode == "stochastic"),
        inputs + old if old else inputs[:1],
        rows,
        runs + 1,
        label,
        whole=whole,
    )
    run_scales = Blockwise(lambda it: it[:, :-1], [scales], rows, runs, label, E4M3.carrier)
    row_scales = Blockwise(lambda it: it[:, -1], [scales], rows, 1, label)
    count, function = max(1, SECTION // columns), partial(_packed, rounding, not old)
    packed = Sectioned(function, [scales, *inputs], rows, columns // 2, label, count, True, whole)
    parts = {
        _RUN_SCALE: PlainTensor((rows, runs), E4M3, run_scales),
        _ROW_SCALE: PlainTensor((rows,), FP32, row_scales),
        _CODEBOOK: codebook,
    }
    tag = {"format": CODEC.name, "group_size": _RUN, "convrot_groupsize": GROUP}
    stored = PlainTensor((rows, columns // 2), INT8, Viewed(packed, torch.int8))
    return QuantizedTensor(tensor.shape, CODEC.name, stored, parts, tag, partial(decode, GROUP))


def _is_like_ours(source: QuantizedTensor) -> bool:
    is_sound = source.format == CODEC.name and source.decode is not None and _CODEBOOK in source.parts
    return is_sound and source.parts[_RUN_SCALE].numel * _RUN == source.numel


def _scales(covers_peaks: bool, values: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
    """For each row: its runs' scales, then its own. `others` ends in the codebook, after any source's grid."""
    *old, codebook = others
    fitted = torch.cat(
        [_fitted(piece, codebook, covers_peaks) for piece in values.split(max(1, SECTION // values.shape[1]))]
    )
    if not old:
        return fitted
    unedited, run_scales, row_scales = old
    steps = run_scales * row_scales * codebook.diff().mean()
    is_kept = torch.from_numpy(keeps_its_grid((values - unedited).numpy(), steps.numpy()))
    return torch.where(is_kept[:, None], torch.cat([run_scales, row_scales], 1), fitted)


def _fitted(values: torch.Tensor, codebook: torch.Tensor, covers_peaks: bool) -> torch.Tensor:
    """The best scales cut peaks off, which is a bias."""
    runs, ties = values.reshape(-1, _RUN), (codebook[1:] + codebook[:-1]) / 2
    peaks, tries, gains = runs.abs().amax(1, keepdim=True).clamp(min=1e-8), [], []
    for share in _PEAK_SHARES:
        levels = codebook[torch.bucketize(runs / (peaks * share), ties)]
        products = (runs * levels).sum(1)
        tries.append(products / levels.square().sum(1).clamp(min=1e-8))
        gains.append(tries[-1] * products)
    best = torch.stack(tries, 1).gather(1, torch.stack(gains, 1).argmax(1, keepdim=True)).view(len(values), -1)
    if covers_peaks:
        best = peaks.view_as(best) * _HEADROOM / codebook.abs().max()
    row_scales = (best.amax(1, keepdim=True) * codebook.abs().max() / INT8_GRID.limit).clamp(min=1e-12)
    return torch.cat([(best / row_scales).clamp(0, E4M3_GRID.limit).to(E4M3.carrier).float(), row_scales], 1)


def _int8_levels(levels: torch.Tensor, run_scales: torch.Tensor) -> torch.Tensor:
    return (levels * run_scales).round_().clamp_(-INT8_GRID.limit, INT8_GRID.limit)


def _packed(
    rounding: Rounding, is_searched: bool, first: int, work: Workspace, scales: torch.Tensor, *others: torch.Tensor
) -> torch.Tensor:
    values, *unedited, codebook = others
    finite_peak(scales.view(-1), rounding.label, work)
    levels = (_int8_levels(codebook, scales[:, :-1, None]) * scales[:, -1:, None]).view(-1, len(codebook))
    below = torch.searchsorted(levels, values.reshape(-1, _RUN)).sub_(1).clamp_(0, len(codebook) - 2)
    low, high = (levels.gather(1, it).view(-1).numpy() for it in (below, below + 1))
    flat, number, steps = values.view(-1).numpy(), below.view(-1).float().numpy(), high - low
    places = number + divided(flat - low, steps).clip(0, 1)
    before = unedited[0].view(-1).numpy() if unedited else None
    section = Section(first * values.shape[1], flat, before, places, steps, low - number * steps, is_searched)
    codes = Chooser(rounding, CODEC.name).numbers(section, work).astype(np.uint8)
    return torch.from_numpy(codes[::2] | (codes[1::2] << 4))


def _run_scales(tensor: QuantizedTensor) -> Step:
    """Some tools store fp8 as bytes."""
    part = tensor.parts[_RUN_SCALE]
    return (part if part.dtype.is_real else part.viewed_as(E4M3)).values


def decode(group: int, tensor: QuantizedTensor) -> Step:
    def int8_values(packed: torch.Tensor, run_scales: torch.Tensor, *codebook: torch.Tensor) -> torch.Tensor:
        unsigned = packed.view(torch.uint8)
        codes = torch.stack([unsigned & 15, unsigned >> 4], 2).flatten(1).int()
        return _int8_levels(codebook[0][codes] if codebook else codes - 8, run_scales)

    stored, scales, width = tensor.codes.data, _run_scales(tensor), tensor.shape[1]
    whole = [tensor.parts[_CODEBOOK].values] if _CODEBOOK in tensor.parts else []
    run = tensor.numel // scales.numel
    codes = Blockwise(int8_values, [stored, scales], scales.numel, run, stored.origin, whole=whole)
    return rotated(MultiplyByScales(codes, tensor.parts[_ROW_SCALE].values, width, (1, width)), group)


def recognise(stored: StoredLayer) -> QuantizedTensor | None:
    if stored.fields.get("format") != CODEC.name or len(stored.codes.shape) != 2:
        return None
    rows, pairs = stored.codes.shape
    group, run = stored.fields.get("convrot_groupsize", GROUP), stored.fields.get("group_size", _RUN)
    is_sound = group in GROUPS and run in (4, 8, 16, 32, 64, 128) and rows * pairs and 2 * pairs % max(group, run) == 0
    if is_sound:
        sizes = {CODES: (8, rows * pairs), _ROW_SCALE: (32, rows)} | (
            {_CODEBOOK: (32, 16)} if _CODEBOOK in stored.parts else {}
        )
        is_sound = any(stored.has_sizes(sizes | {_RUN_SCALE: (bits, 2 * rows * pairs // run)}) for bits in (8, 32))
    return stored.read_as(CODEC.name, (rows, 2 * pairs), partial(decode, int(group)) if is_sound else None)


CODEC = Codec("asym_w4a8_int8", encode, recognise, multiples=(1, GROUP), packs=True)
