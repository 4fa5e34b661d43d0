"""Lining up the candidates with the model, and reading the same small pieces of each."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

import torch

from ...basics.errors import WeightloomError
from ...engine import Step, read_whole
from ...model.alignment import Alignment
from ...model.state_dict import StateDict
from ...model.tensor import LazyTensor
from ...ops.to_comfy_keys import to_comfy_keys
from ...steps.pieces import Pieces, part_of
from .fitting import Products

OUTSIDE = "outside blocks"
_STRIP_SHARE, _MOST_IN_A_BLOCK, _MOST_TENSORS = 0.01, 2**19, 512
_RUN = 256  # values that the widest formats decode together
_FEW = 32  # values of each other tensor, by which a copy is checked


class Samples:
    """The model is number 0, and the candidates that have its layout follow."""

    def __init__(self, model: StateDict, candidates: Iterable[StateDict]) -> None:
        model = _in_one_spelling(model)
        anatomy, own = model.anatomy, model.tensors
        self.component = anatomy.blocks[0].stack.component if anatomy.blocks else anatomy.components[0]
        keys = [key for key in self.component.keys if key in anatomy.learned and len(own[key].shape) > 1]
        first_layer = self.component.family.image_input  # which is wider in an inpainting model
        keys = [key for key in keys if self.component.bare(key) != first_layer]
        keys = [key for key in keys if own[key].numel * _STRIP_SHARE >= _RUN / 4]
        if not keys:
            raise WeightloomError(f"{model.name} has no layer that is large enough to sample. Pick a whole model.")
        places = {key: place for place, block in enumerate(anatomy.blocks) for key in block.keys}
        keys = sorted(sorted(keys, key=_scattered)[:_MOST_TENSORS], key=lambda key: places.get(key, len(places)))

        self.keys = keys
        self.blocks = [str(anatomy.block_of.get(key, OUTSIDE)) for key in keys]
        self.sizes = torch.tensor([own[key].numel for key in keys], dtype=torch.float64)
        self.models, self.tensors = [model], [{key: own[key] for key in keys}]
        self.partial: list[str] = []  # candidates that are left out because they lack some layers
        self.damaged: list[str] = []  # or because they cannot be read
        for candidate in candidates:
            partners = _partners(model, keys, converted := _in_one_spelling(candidate))
            if len(partners) == len(keys):
                self.models.append(converted)
                self.tensors.append(partners)
            elif 2 * len(partners) > len(keys):
                self.partial.append(candidate.name)

    @property
    def names(self) -> list[str]:
        return [it.name for it in self.models]

    def other_differences(self, number: int) -> list[str]:
        """What parts a model from the first beside the sampled layers: their order, or small or absent tensors."""
        ours, theirs = self.models[0], self.models[number]
        alignment = Alignment(ours, theirs, (ours.name, theirs.name))
        if alignment.report.rows:
            return ["the number or order of its blocks"]
        others = [key for key in ours.tensors if key in ours.anatomy.learned and key not in self.tensors[0]]
        paired = [key for key in others if alignment.meets_weight(key) and alignment.shapes_fit(key)]
        absent = [key for key in alignment.only_in_other if key in theirs.anatomy.learned]
        absent += sorted(set(others) - set(paired))
        pairs = {key: (ours.tensors[key], alignment.partner(key)) for key in paired}
        pairs = {key: pair for key, pair in pairs.items() if not any(it.is_narrow for it in pair)}
        starts = [
            read_whole({key: part_of(it[side].values, 0, min(it[side].numel, _FEW)) for key, it in pairs.items()})
            for side in (0, 1)
        ]
        return absent + [key for key in pairs if not torch.allclose(starts[0][key], starts[1][key], 2**-7, 1e-7)]

    def read(self, check_in: Callable[[float], None]) -> tuple[Products, Products, torch.Tensor]:
        """The products of the models' strips, plain and weighted for a fit. Then some values of the model."""
        by_block = defaultdict(list)
        for key, block in zip(self.keys, self.blocks, strict=True):
            by_block[block].append(key)
        plain, weighted, values, damaged = [], [], [], set()
        for done, keys in enumerate(by_block.values()):
            share = min(_STRIP_SHARE, _MOST_IN_A_BLOCK / sum(self.tensors[0][key].numel for key in keys))
            strips = [self._strips(0, keys, share)]
            for number in range(1, len(self.models)):
                check_in((done + number / len(self.models)) / len(by_block))
                try:
                    strips.append(strips[0] if number in damaged else self._strips(number, keys, share))
                except WeightloomError:
                    damaged.add(number)
                    self.damaged.append(self.models[number].name)
                    strips.append(strips[0])
            for key in keys:
                matrix = torch.stack([it[key] for it in strips]).double()
                weights = _weights(matrix)
                plain.append((matrix @ matrix.T, float(matrix.shape[1])))
                weighted.append((matrix * weights @ matrix.T, float(weights.sum())))
                values.append(strips[0][key][:1024].clone())

        sound = [number for number in range(len(self.models)) if number not in damaged]
        self.models, self.tensors = [self.models[it] for it in sound], [self.tensors[it] for it in sound]
        return Products.of(plain, sound), Products.of(weighted, sound), torch.cat(values)

    def corner(self, key: str, rows: int, columns: int, numbers: Sequence[int]) -> torch.Tensor:
        """The first rows and columns of a tensor in each of these models."""
        width = self.tensors[0][key].numel // self.tensors[0][key].rows
        steps = {str(it): self.tensors[it][key].values for it in numbers}
        starts = range(0, rows * width, width)
        corners = {name: Pieces([(it, at, at + columns) for at in starts], it.origin) for name, it in steps.items()}
        return torch.stack(list(_finite(corners).values())).view(len(numbers), rows, columns)

    def _strips(self, number: int, keys: list[str], share: float) -> dict[str, torch.Tensor]:
        """One run of each tensor, since a disk is slow to seek. Its place differs, to meet q, k and v alike."""
        steps = {}
        for key in keys:
            tensor = self.tensors[number][key]
            length = max(int(share * tensor.numel), _RUN // 4)
            start = _scattered(key) % (tensor.numel - length) // _RUN * _RUN
            steps[key] = part_of(tensor.values, start, start + length)
        return _finite(steps)


def _weights(strips: torch.Tensor) -> torch.Tensor:
    """More for small values. Where models are a few steps of bf16 apart, rounding pulls a mix to its nearer parent."""
    if len(strips) == 1:
        return torch.ones_like(strips[0])
    distance, nearest = (strips[1:] - strips[0]).square().mean(1).min(0)
    squares = strips[1 + nearest].square()  # not the model's own, which would favour some of its errors
    weights = 1 / (squares + 100 * distance + 1e-3 * squares.mean() + 1e-60)
    return weights * weights.sum() / weights.square().sum()  # so that they add up to the values that they are worth


def _finite(steps: Mapping[str, Step]) -> dict[str, torch.Tensor]:
    found = read_whole(steps)
    if damaged := [steps[name].origin for name, values in found.items() if not values.isfinite().all()]:
        raise WeightloomError(f"{damaged[0]} holds NaN or inf. Use an undamaged copy, or a Cast with `replace_nan`.")
    return found


def _scattered(key: str) -> int:
    return zlib.crc32(ascii(key).encode())


def _in_one_spelling(model: StateDict) -> StateDict:
    with suppress(WeightloomError):
        return to_comfy_keys(model).with_provenance(name=model.name)
    return model


def _partners(model: StateDict, keys: list[str], candidate: StateDict) -> dict[str, LazyTensor]:
    alignment = Alignment(model, candidate, (model.name, candidate.name))
    with suppress(WeightloomError):
        alignment.require_known_blocks(keys, candidate.name)
        return {
            key: alignment.partner(key) for key in keys if alignment.meets_weight(key) and alignment.shapes_fit(key)
        }
    return {}
