"""4-bit codes for 16 levels, after a rotation. An fp8 scale for each run makes int8 of them, and a row's scale values.

The layout is comfy-kitchen's.
"""

from functools import partial

import torch

from ..engine import Step
from ..engine.bits import Floats
from ..model.dtypes import E4M3, FP32
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Scales
from ..steps.rounding.grids import E4M3_GRID, INT8_GRID, SECTION, Grid, Section, divided
from ..steps.scales import MultiplyByScales
from .format import Fit, Format, Weights
from .names import CODES
from .rotation import GROUP, GROUPS, rotated
from .scales import keeps_its_grid
from .stored import StoredLayer
from .w4a4 import in_nibbles

_NAME = "asym_w4a8_int8"
_RUN = 16
_RUNS = (4, 8, 16, 32, 64, 128)  # those that we read
_RUN_SCALE, _ROW_SCALE, _CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
# The best levels for runs of 16 Gaussian values over their peak, by Lloyd's method. The rotation makes them Gaussian.
_UPPER_LEVELS = (0.052, 0.156, 0.264, 0.378, 0.502, 0.639, 0.795, 0.981)
_LEVELS = (*(-level for level in reversed(_UPPER_LEVELS)), *_UPPER_LEVELS)
_HEADROOM = 1.07  # for a scale that fp8 rounds down
_PEAK_SHARES = (1.0, 0.92, 1.08)  # where a run's search starts


class W4A8(Format):
    name = _NAME
    multiples = (1, GROUP)
    is_rotated = changes_width = True

    def fit(self, weights: Weights) -> Fit:
        rows, columns = weights.tensor.shape
        runs, label, source = columns // _RUN, weights.rounding.label, weights.source
        codebook = PlainTensor.of(torch.tensor(_LEVELS, dtype=torch.float32, device="cpu"), label)
        old: list[Step] = []
        if weights.unedited and isinstance(source, QuantizedTensor) and _is_like_ours(source):
            old = [weights.unedited, _run_scales(source), source.parts[_ROW_SCALE].values]
            codebook = source.parts[_CODEBOOK]

        choose = partial(_scales, weights.must_cover_peaks)
        scales = Scales(choose, [weights.values, *old], rows, label, [codebook.values], size=runs + 1)
        run_scales = Blockwise(lambda it: it[:, :-1], [scales], rows, runs, label, E4M3.carrier)
        row_scales = Blockwise(lambda it: it[:, -1], [scales], rows, 1, label)
        parts = {
            _RUN_SCALE: PlainTensor((rows, runs), E4M3, run_scales),
            _ROW_SCALE: PlainTensor((rows,), FP32, row_scales),
            _CODEBOOK: codebook,
        }
        levels = Blockwise(_levels, [scales], rows, runs * len(_LEVELS), label, whole=[codebook.values])
        return Fit(_LevelGrid(columns, is_searched=not old), levels, parts)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        tag = {"format": self.name, "group_size": _RUN, "convrot_groupsize": GROUP}
        return QuantizedTensor(shape, self.name, in_nibbles(shape, codes), fit.parts, tag, partial(_decode, GROUP))

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        if stored.fields.get("format") != self.name or len(stored.codes.shape) != 2:
            return None
        rows, pairs = stored.codes.shape
        group, run = stored.fields.get("convrot_groupsize", GROUP), stored.fields.get("group_size", _RUN)
        is_sound = group in GROUPS and run in _RUNS and rows * pairs and 2 * pairs % max(group, run) == 0
        if is_sound:
            sizes = {CODES: (8, rows * pairs), _ROW_SCALE: (32, rows)}
            if _CODEBOOK in stored.parts:
                sizes[_CODEBOOK] = (32, len(_LEVELS))
            is_sound = any(stored.has_sizes(sizes | {_RUN_SCALE: (bits, 2 * rows * pairs // run)}) for bits in (8, 32))
        return stored.read_as(self.name, (rows, 2 * pairs), partial(_decode, int(group)) if is_sound else None)


class _LevelGrid(Grid):
    """A run's scales are the values of all its codes, in rising order."""

    scales_per_run = len(_LEVELS)
    seed = _NAME

    def __init__(self, columns: int, is_searched: bool) -> None:
        self.section_size = max(1, SECTION // columns) * columns
        self.is_searched = is_searched

    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        levels = torch.from_numpy(scales)
        below = torch.searchsorted(levels, torch.from_numpy(values)).sub_(1).clamp_(0, len(_LEVELS) - 2)
        low, high = (levels.gather(1, it).view(-1).numpy() for it in (below, below + 1))
        flat, numbers, steps = values.ravel(), below.view(-1).float().numpy(), high - low
        places = numbers + divided(flat - low, steps).clip(0, 1)
        return Section(flat, unedited, places, steps, low - numbers * steps, is_searched=self.is_searched)


def _is_like_ours(source: QuantizedTensor) -> bool:
    is_sound = source.format == _NAME and source.decode is not None and _CODEBOOK in source.parts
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
    """Fit each run's scale by least squares from a few starts, and keep the best."""
    runs, ties = values.reshape(-1, _RUN), (codebook[1:] + codebook[:-1]) / 2
    peaks = runs.abs().amax(1, keepdim=True).clamp(min=1e-8)
    tries, gains = [], []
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


def _levels(scales: torch.Tensor, codebook: torch.Tensor) -> torch.Tensor:
    return _int8_levels(codebook, scales[:, :-1, None]).mul_(scales[:, -1:, None])


def _run_scales(tensor: QuantizedTensor) -> Step:
    """The runs' scales in fp32. Some tools store fp8 as bytes."""
    part = tensor.parts[_RUN_SCALE]
    return (part if part.dtype.is_real else part.viewed_as(E4M3)).values


def _decode(group: int, tensor: QuantizedTensor) -> Step:
    def int8_values(packed: torch.Tensor, run_scales: torch.Tensor, *codebook: torch.Tensor) -> torch.Tensor:
        unsigned = packed.view(torch.uint8)
        codes = torch.stack([unsigned & 15, unsigned >> 4], 2).flatten(1).int()
        return _int8_levels(codebook[0][codes] if codebook else codes - 8, run_scales)

    stored, scales, width = tensor.codes.data, _run_scales(tensor), tensor.shape[1]
    whole = [tensor.parts[_CODEBOOK].values] if _CODEBOOK in tensor.parts else []
    run = tensor.numel // scales.numel
    codes = Blockwise(int8_values, [stored, scales], scales.numel, run, stored.origin, whole=whole)
    return rotated(MultiplyByScales(codes, tensor.parts[_ROW_SCALE].values, width, (1, width)), group)
