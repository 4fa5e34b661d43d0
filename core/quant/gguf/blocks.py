"""GGUF's block types as formats. A block holds its scales beside its codes, so a layer has no other parts."""

from dataclasses import dataclass

import numpy as np
import torch

from ...engine import CHUNK, Step, Workspace
from ...engine.bits import Floats
from ...model.dtypes import UINT8
from ...model.state_dict import StateDict
from ...model.tensor import BlockTensor, PlainTensor, QuantizedTensor
from ...steps.casts import count_clamped, finite_peak
from ...steps.functions import Blockwise, Sectioned
from ...steps.rounding.grids import SECTION, Grid, Section, divided
from ..format import Fit, Format, Weights
from ..scales import keeps_its_grid
from .layouts import Fields, pack, unpack
from .search import HALF_LIMIT, Groups, ratio, search
from .tables import TABLE_TYPES, TableType
from .types import BLOCK_TYPES, BlockType

_IMPORTANCE_RANGE = (0.05, 1e6)  # times the typical one. An input that the prompts left idle still counts a little
_FEW_VALUES = 0.05  # of a model's. In a type of 32 they make the file 4% larger at most
# For values that make no blocks of 256: a type of 32 that is at least as exact.
SHORTER = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class BlockFormat(Format):
    uses_importance = is_sampled = True
    shape_rule = "whole blocks of 32 values"

    def __init__(self, kind: BlockType) -> None:
        self.name, self.kind = kind.name, kind

    def fit(self, weights: Weights) -> Fit:
        kind, source, label = self.kind, weights.source, weights.rounding.label
        inputs = [weights.values]
        if weights.unedited and isinstance(source, BlockTensor) and source.format == kind.name:
            inputs += [weights.unedited, source.codes.data]
        importance = _Importance.of(weights.importance, weights.tensor.shape)
        function = ScaleSearch(kind, label, weights.values.origin, importance)
        grid, blocks = _BlockGrid(kind), weights.values.numel // kind.size
        scales = Sectioned(function, inputs, blocks, grid.scales_per_run, label, torch.float32, SECTION // kind.size)
        return Fit(grid, scales)

    def pack(self, shape: tuple[int, ...], codes: Step, fit: Fit) -> QuantizedTensor:
        def blocks(first: int, work: Workspace, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
            fields = _as_fields(scales.numpy())
            fields |= {"s": fields["s"].astype(np.uint8), "q": codes.numpy().view(np.uint8) + np.uint8(kind.zero)}
            return torch.from_numpy(pack(kind.layout, fields))

        kind, inputs = self.kind, [codes, fit.scales]
        count, section = codes.numel // kind.size, 2 * CHUNK // kind.size
        together = -(-codes.unit // kind.size)  # or it would ask for other ranges of scales, and search them twice
        data = Sectioned(blocks, inputs, count, kind.nbytes, codes.origin, torch.uint8, section, together)
        return block_tensor(kind.name, kind.size, shape, data)

    def for_layer(self, state_dict: StateDict, key: str) -> "BlockFormat | None":
        """Only ComfyUI-GGUF lets a block run on into the next row, so that is done only where it saves much."""
        tensor, anatomy = state_dict.tensors[key], state_dict.anatomy
        is_cheap = anatomy.uneven_shares[anatomy.component_of[key]] <= _FEW_VALUES
        has_whole_rows = is_cheap and len(tensor.shape) == 2 and tensor.shape[1] % 32 == 0
        values = tensor.shape[-1] if has_whole_rows or state_dict.is_from_llama_cpp else tensor.numel
        formats = (self, BLOCK_FORMATS[SHORTER.get(self.name, self.name)])
        return next((it for it in formats if values % it.kind.size == 0), None)


BLOCK_FORMATS = {name: BlockFormat(kind) for name, kind in BLOCK_TYPES.items()}
_READABLE: dict[str, BlockType | TableType] = {**BLOCK_TYPES, **TABLE_TYPES}


def block_tensor(name: str, block: int, shape: tuple[int, ...], data: Step) -> BlockTensor:
    """A layer from the bytes of its blocks. A type that we do not know can still be copied."""
    decode = _decode if name in _READABLE else None
    return BlockTensor(shape, name, PlainTensor((data.numel,), UINT8, data), decode=decode, block=block)


def _decode(tensor: QuantizedTensor) -> Step:
    return _Decoded(_READABLE[tensor.format], tensor.codes.data)


class _Decoded(Blockwise):
    is_source = True  # bytes cannot be looked at for NaN, so a damaged scale first shows here

    def __init__(self, kind: BlockType | TableType, data: Step) -> None:
        def values(blocks: torch.Tensor) -> torch.Tensor:
            with np.errstate(invalid="ignore", over="ignore"):
                return torch.from_numpy(kind.values(unpack(kind.layout, blocks.numpy())))

        super().__init__(values, [data], data.numel // kind.nbytes, kind.size, data.origin)


class _BlockGrid(Grid):
    """A block's scales are `d`, `m`, all of `s`, and last a 1 if they were searched anew."""

    def __init__(self, kind: BlockType) -> None:
        self.kind, self.scales_per_run = kind, 3 + kind.multiples

    @property
    def seed(self) -> object:
        return self.kind.name

    def section(self, values: Floats, unedited: Floats | None, scales: Floats) -> Section:
        kind, flat = self.kind, values.ravel().clip(-HALF_LIMIT, HALF_LIMIT)
        steps, offsets = (np.repeat(it, kind.group) for it in kind.grid(_as_fields(scales)))
        places = divided(flat - offsets, steps).clip(-kind.zero, kind.top - kind.zero)
        return Section(flat, unedited, places, steps, offsets, is_searched=float(scales[:, -1].mean()) > 0.5)

    def nearest(self, values: Floats, scales: Floats) -> Floats:
        """By the reciprocals of the steps, which is how the search judged them."""
        kind = self.kind
        steps, offsets = (it.reshape(-1, 1) for it in kind.grid(_as_fields(scales)))
        places = torch.from_numpy(values).view(-1, kind.group).clamp(-HALF_LIMIT, HALF_LIMIT)
        if kind.has_minimum:
            places -= torch.from_numpy(offsets)
        places *= torch.from_numpy(ratio(np.float32(1), steps))
        return places.round_().clamp_(-kind.zero, kind.top - kind.zero).numpy()


def _as_fields(scales: Floats) -> Fields:
    return {"d": scales[:, :1], "m": scales[:, 1:2], "s": scales[:, 2:-1]}


class _Importance:
    """How much each value's error counts, relative to a typical one."""

    def __init__(self, energy: torch.Tensor, width: int) -> None:
        typical = energy[energy > 0].median()
        self._levels = (energy / typical).clamp(*_IMPORTANCE_RANGE).reshape(-1).numpy()
        self._run = 1 if energy.shape[0] == 1 else width  # values in a row that share a level

    @classmethod
    def of(cls, energy: torch.Tensor | None, shape: tuple[int, ...]) -> "_Importance | None":
        return cls(energy, shape[-1]) if energy is not None and energy.numel() > 1 and energy.any() else None

    def at(self, start: int, count: int) -> Floats:
        first, last = start // self._run, (start + count - 1) // self._run
        levels = np.resize(np.roll(self._levels, -first), last + 1 - first)
        return levels if self._run == 1 else np.repeat(levels, self._run)[start % self._run :][:count]


@dataclass(frozen=True)
class ScaleSearch:
    """From the values of some blocks to their scales. After a small edit of blocks, it keeps their old scales."""

    kind: BlockType
    label: str
    origin: str
    importance: _Importance | None
    groups: type[Groups] = Groups  # a fused job puts its kernels here

    def __call__(self, first: int, work: Workspace, given: torch.Tensor, *old: torch.Tensor) -> torch.Tensor:
        kind, values = self.kind, given.numpy()
        if finite_peak(given.view(-1), self.origin, work) > HALF_LIMIT:  # ComfyUI-GGUF decodes in fp16
            count_clamped(given, HALF_LIMIT, self.label, work)
            values = values.clip(-HALF_LIMIT, HALF_LIMIT)
        weights = self.importance.at(first * kind.size, values.size).reshape(values.shape) if self.importance else None
        if not old:
            return torch.from_numpy(self._searched(values, weights))
        unedited, blocks = (it.numpy() for it in old)
        fields = unpack(kind.layout, blocks)
        scales = self._as_scales(fields, is_searched=False)
        has_drifted = ~keeps_its_grid(values - unedited, kind.grid(fields)[0])
        if has_drifted.any():
            scales[has_drifted] = self._searched(values[has_drifted], None if weights is None else weights[has_drifted])
        return torch.from_numpy(scales)

    def _searched(self, values: Floats, weights: Floats | None) -> Floats:
        return self._as_scales(search(self.groups(self.kind, values, weights)), is_searched=True)

    def _as_scales(self, fields: Fields, is_searched: bool) -> Floats:
        scales = np.empty((len(fields["d"]), 3 + self.kind.multiples), np.float32)
        scales[:, :1], scales[:, 1:2], scales[:, 2:-1] = fields["d"], fields.get("m", 0), fields.get("s", 0)
        scales[:, -1] = is_searched
        return scales
