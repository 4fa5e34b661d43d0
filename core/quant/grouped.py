"""What `w4a8.py` and `w6a8.py` share. An fp8 scale for each run makes int8 of a code, and a row's scale a value."""

from abc import abstractmethod
from functools import partial

import torch

from ..engine import Step
from ..model.dtypes import E4M3, FP32
from ..model.tensor import PlainTensor, QuantizedTensor
from ..steps.functions import Blockwise, Scales
from ..steps.rounding.grids import INT8_GRID, SECTION, Grid
from ..steps.scales import MultiplyByScales
from .format import Fit, Format, Weights
from .names import CODES, GROUP_SIZE
from .rotation import GROUP_FIELD, RotatedFormat, group_of, rotated
from .scales import keeps_its_grid
from .stored import StoredLayer

_RUN_SCALE, _ROW_SCALE, _CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
_USUAL_RUN = 16
_RUNS = (4, 8, 16, 32, 64, 128, 256)


class GroupedInt8(RotatedFormat):
    bits: int  # of a code
    levels: tuple[float, ...] = ()  # its codebook, which the file holds; without one, the codes are integers
    run = _USUAL_RUN
    changes_width = True

    @abstractmethod
    def fitted(self, runs: torch.Tensor, codebook: torch.Tensor, covers_peaks: bool) -> torch.Tensor:
        """From values shaped (rows, runs, run): for each row its runs' scales, then its own."""

    @abstractmethod
    def grid(self, scales: Step, codebook: Step, shape: tuple[int, ...], is_searched: bool) -> tuple[Grid, Step]:
        """The grid, and its scales for each run, from the rows that `fitted` gives."""

    @abstractmethod
    def packed(self, shape: tuple[int, ...], codes: Step) -> PlainTensor: ...

    def fit(self, weights: Weights) -> Fit:
        rows, columns = weights.tensor.shape
        runs, label, source = columns // self.run, weights.rounding.label, weights.source
        levels = self.levels or range(-(1 << self.bits - 1), 1 << self.bits - 1)
        codebook = PlainTensor.of(torch.tensor(levels, dtype=torch.float32, device="cpu"), label)
        old: list[Step] = []
        if weights.unedited and isinstance(source, QuantizedTensor) and self._has_our_grid(source):
            old = [weights.unedited, _run_scales(source), source.parts[_ROW_SCALE].values]
            codebook = source.parts.get(_CODEBOOK, codebook)

        choose = partial(self._scales, weights.must_cover_peaks)
        scales = Scales(choose, [weights.values, *old], rows, label, [codebook.values], size=runs + 1)
        run_scales = Blockwise(lambda it: it[:, :-1], [scales], rows, runs, label, E4M3.carrier)
        row_scales = Blockwise(lambda it: it[:, -1], [scales], rows, 1, label)
        parts = {
            _RUN_SCALE: PlainTensor((rows, runs), E4M3, run_scales),
            _ROW_SCALE: PlainTensor((rows,), FP32, row_scales),
        }
        if self.levels:
            parts[_CODEBOOK] = codebook
        return Fit(*self.grid(scales, codebook.values, weights.tensor.shape, is_searched=not old), parts)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        tag = {"format": self.name, GROUP_SIZE: self.run, GROUP_FIELD: self.group}
        decode = partial(self._decode, self.group)
        return QuantizedTensor(shape, self.name, self.packed(shape, codes), fit.parts, tag, decode)

    def recognise(self, stored: StoredLayer) -> QuantizedTensor | None:
        if stored.fields.get("format") != self.name or len(stored.codes.shape) != 2:
            return None
        rows, width = stored.codes.shape
        columns, run = width * 8 // self.bits, stored.fields.get(GROUP_SIZE, _USUAL_RUN)
        group = group_of(stored.fields, columns)
        is_sound = bool(rows and group and run in _RUNS and columns % run == 0 and columns * self.bits == width * 8)
        if is_sound:
            sizes = {CODES: (8, rows * width), _ROW_SCALE: (32, rows)}
            if _CODEBOOK in stored.parts:
                sizes[_CODEBOOK] = (32, 1 << self.bits)
            is_sound = any(stored.has_sizes(sizes | {_RUN_SCALE: (bits, rows * columns // run)}) for bits in (8, 32))
        return stored.read_as(self.name, (rows, columns), partial(self._decode, group) if is_sound else None)

    def like(self, layer: QuantizedTensor) -> Format:
        format = super().like(layer)
        assert isinstance(format, GroupedInt8)
        format.run = layer.numel // layer.parts[_RUN_SCALE].numel
        return format

    def _has_our_grid(self, source: QuantizedTensor) -> bool:
        if source.format != self.name or source.decode is None or (_CODEBOOK in source.parts) != bool(self.levels):
            return False
        return source.parts[_RUN_SCALE].numel * self.run == source.numel and self.is_rotated_as(source)

    def _scales(self, covers_peaks: bool, values: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """As `fitted`, but a row with a small edit keeps its scales. `others` has any old grid, then the codebook."""
        *old, codebook = others
        pieces = values.unflatten(1, (-1, self.run)).split(max(1, SECTION // values.shape[1]))
        fitted = torch.cat([self.fitted(piece, codebook, covers_peaks) for piece in pieces])
        if not old:
            return fitted
        unedited, run_scales, row_scales = old
        steps = run_scales * row_scales * codebook.diff().mean()
        is_kept = torch.from_numpy(keeps_its_grid((values - unedited).numpy(), steps.numpy()))
        return torch.where(is_kept[:, None], torch.cat([run_scales, row_scales], 1), fitted)

    def _decode(self, group: int, tensor: QuantizedTensor) -> Step:
        def int8_values(packed: torch.Tensor, run_scales: torch.Tensor, *codebook: torch.Tensor) -> torch.Tensor:
            """A row has the low four bits of its codes, and then any further two."""
            nibbles, top_bits = packed.view(torch.uint8).tensor_split([columns // 2], 1)
            codes = torch.stack([nibbles & 15, nibbles >> 4], 2).flatten(1)
            if self.bits == 6:
                codes |= torch.stack([top_bits >> shift & 3 for shift in (0, 2, 4, 6)], 2).flatten(1) << 4
            levels = codebook[0][codes.int()] if codebook else codes.float() - (1 << self.bits - 1)
            return int8_levels(levels.view(*run_scales.shape, -1), run_scales[..., None])

        rows, columns = tensor.shape
        stored = tensor.codes.data
        whole = [tensor.parts[_CODEBOOK].values] if _CODEBOOK in tensor.parts else []
        codes = Blockwise(int8_values, [stored, _run_scales(tensor)], rows, columns, stored.origin, whole=whole)
        return rotated(MultiplyByScales(codes, tensor.parts[_ROW_SCALE].values, columns, (1, columns)), group)


def int8_levels(levels: torch.Tensor, run_scales: torch.Tensor) -> torch.Tensor:
    return (levels * run_scales).round_().clamp_(-INT8_GRID.limit, INT8_GRID.limit)


def _run_scales(tensor: QuantizedTensor) -> Step:
    """The runs' scales in fp32. Some tools store fp8 as bytes."""
    part = tensor.parts[_RUN_SCALE]
    return (part if part.dtype.is_real else part.viewed_as(E4M3)).values
