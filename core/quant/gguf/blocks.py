"""Between a tensor's values and GGUF's blocks."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ...engine import Step, Workspace
from ...model.dtypes import UINT8
from ...model.tensor import BlockTensor, LazyTensor, PlainTensor, QuantizedTensor
from ...steps.functions import Blockwise, Sectioned
from ...steps.grids import Floats
from ...steps.neighbours import SECTION, Chooser, Rounding, Section
from ...steps.rounding import count_clamped, finite_peak
from ...steps.snapping import divided
from ..scales import keeps_its_grid, source_of
from .layouts import Fields, pack, unpack
from .search import HALF_LIMIT, Groups, search
from .types import BLOCK_TYPES, BlockType

_IMPORTANCE_RANGE = (0.05, 1e6)  # times the typical one. An input that the prompts left idle still counts a little


def block_tensor(name: str, block: int, shape: tuple[int, ...], data: Step) -> BlockTensor:
    """`data` is its bytes. A type that we do not know can still be copied."""
    decode = _decode if name in BLOCK_TYPES else None
    return BlockTensor(shape, name, PlainTensor((data.numel,), UINT8, data), decode=decode, block=block)


def _decode(tensor: QuantizedTensor) -> Step:
    return _Decoded(BLOCK_TYPES[tensor.format], tensor.codes.data)


class _Decoded(Blockwise):
    is_source = True  # bytes cannot be looked at for NaN, so a damaged scale first shows here

    def __init__(self, kind: BlockType, data: Step) -> None:
        def values(blocks: torch.Tensor) -> torch.Tensor:
            with np.errstate(invalid="ignore"):
                return torch.from_numpy(kind.values(unpack(kind.layout, blocks.numpy())))

        super().__init__(values, [data], data.numel // kind.nbytes, kind.size, data.origin)


def encode(kind: BlockType, tensor: LazyTensor, rounding: Rounding, energy: torch.Tensor | None = None) -> BlockTensor:
    """`energy` is the mean square of the input that each value multiplies, shaped to multiply the tensor."""
    inputs, source = [tensor.values], source_of(tensor, rounding)
    if tensor.unedited:
        inputs.append(tensor.unedited)
        if isinstance(source, BlockTensor) and source.format == kind.name:
            inputs.append(source.codes.data)
    blocks, is_fixed = tensor.numel // kind.size, bool(tensor.unedited) or rounding.mode == "stochastic"
    function = Packer(kind, rounding, tensor.values.origin, _Importance.of(energy, tensor.shape))
    data = Sectioned(function, inputs, blocks, kind.nbytes, rounding.label, SECTION // kind.size, is_fixed)
    return replace(block_tensor(kind.name, kind.size, tensor.shape, data), is_ours=True, rounded_from=tensor.exact)


class _Importance:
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
class Packer:
    """Values to the bytes of their blocks."""

    kind: BlockType
    rounding: Rounding
    origin: str
    importance: _Importance | None
    groups: type[Groups] = Groups

    def __call__(
        self,
        first: int,
        work: Workspace,
        given: torch.Tensor,
        unedited: torch.Tensor | None = None,
        old_blocks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        kind, values, start = self.kind, given.numpy(), first * self.kind.size
        if finite_peak(given.view(-1), self.origin, work) > HALF_LIMIT:  # ComfyUI-GGUF decodes in fp16
            count_clamped(given, HALF_LIMIT, self.rounding.label, work)
            values = values.clip(-HALF_LIMIT, HALF_LIMIT)
        weights = self.importance.at(start, values.size).reshape(values.shape) if self.importance else None
        before = None if unedited is None else unedited.numpy()
        if before is None or old_blocks is None:
            fields, is_searched = search(self.groups(kind, values, weights)), True
        else:
            fields = unpack(kind.layout, old_blocks.numpy())
            is_searched = self._renew_drifted(fields, values, before, weights) > 0.5
        if before is not None or self.rounding.mode == "stochastic":
            steps, offsets = (np.repeat(it, kind.group) for it in kind.grid(fields))
            flat = values.reshape(-1)
            places = divided(flat - offsets, steps).clip(-kind.zero, kind.top - kind.zero)
            section = Section(
                start, flat, None if before is None else before.reshape(-1), places, steps, offsets, is_searched
            )
            numbers = Chooser(self.rounding, kind.name).numbers(section, work)
            fields["q"] = (numbers + kind.zero).astype(np.uint8).reshape(values.shape)
        return torch.from_numpy(pack(kind.layout, fields))

    def _renew_drifted(self, fields: Fields, values: Floats, unedited: Floats, weights: Floats | None) -> float:
        """Search anew for the blocks that an edit has moved far from their grids. Returns their share."""
        has_drifted = ~keeps_its_grid(values - unedited, self.kind.grid(fields)[0])
        if has_drifted.any():
            groups = self.groups(self.kind, values[has_drifted], None if weights is None else weights[has_drifted])
            for name, found in search(groups).items():
                if name in fields:
                    fields[name][has_drifted] = found
        return float(has_drifted.mean())
