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
_LEAST_IN_COMMON = 0.9  # of the sampled tensors


class Samples:
    """The model is number 0, and the candidates that have its layout follow."""

    def __init__(self, model: StateDict, candidates: Iterable[StateDict]) -> None:
        model = _in_one_spelling(model)
        anatomy, own = model.anatomy, model.tensors
        self.component = anatomy.blocks[0].stack.component if anatomy.blocks else anatomy.components[0]
        keys = [key for key in self.component.keys if key in anatomy.learned and len(own[key].shape) > 1]
        keys = [key for key in keys if own[key].numel * _STRIP_SHARE >= _RUN / 4]
        if not keys:
            raise WeightloomError(f"{model.name} has no layer that is large enough to sample. Pick a whole model.")
        places = {key: place for place, block in enumerate(anatomy.blocks) for key in block.keys}
        keys = sorted(sorted(keys, key=_scattered)[:_MOST_TENSORS], key=lambda key: places.get(key, len(places)))

        self.names, self.tensors = [model.name], [{key: own[key] for key in keys}]
        self.unreadable: list[str] = []  # the errors of the candidates that were left out for them
        for candidate in candidates:
            if len(partners := _partners(model, keys, candidate)) >= _LEAST_IN_COMMON * len(keys):
                self.names.append(candidate.name)
                self.tensors.append(partners)
        self.keys = [key for key in keys if all(key in it for it in self.tensors)]
        self.blocks = [str(anatomy.block_of.get(key, OUTSIDE)) for key in self.keys]
        self.sizes = torch.tensor([own[key].numel for key in self.keys], dtype=torch.float64)

    def read(self, check_in: Callable[[float], None]) -> tuple[Products, Products, torch.Tensor]:
        """The products of the models' strips, plain and weighted for a fit. Then some values of the model."""
        by_block = defaultdict(list)
        for key, block in zip(self.keys, self.blocks, strict=True):
            by_block[block].append(key)
        plain, weighted, values, damaged = [], [], [], set()
        for done, keys in enumerate(by_block.values()):
            share = min(_STRIP_SHARE, _MOST_IN_A_BLOCK / sum(self.tensors[0][key].numel for key in keys))
            strips = [self._strips(0, keys, share)]
            for number in range(1, len(self.names)):
                check_in((done + number / len(self.names)) / len(by_block))
                try:
                    strips.append(strips[0] if number in damaged else self._strips(number, keys, share))
                except WeightloomError as error:
                    damaged.add(number)
                    self.unreadable.append(str(error))
                    strips.append(strips[0])
            for key in keys:
                matrix = torch.stack([it[key] for it in strips]).double()
                weights = _weights(matrix)
                plain.append((matrix @ matrix.T, float(matrix.shape[1])))
                weighted.append((matrix * weights @ matrix.T, float(weights.sum())))
                values.append(strips[0][key][:1024].clone())

        sound = [number for number in range(len(self.names)) if number not in damaged]
        self.names, self.tensors = [self.names[it] for it in sound], [self.tensors[it] for it in sound]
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
        return to_comfy_keys(model)
    return model


def _partners(model: StateDict, keys: list[str], candidate: StateDict) -> dict[str, LazyTensor]:
    alignment = Alignment(model, _in_one_spelling(candidate), (model.name, candidate.name))
    with suppress(WeightloomError):
        alignment.require_known_blocks(keys, candidate.name)
        return {
            key: alignment.partner(key) for key in keys if alignment.meets_weight(key) and alignment.shapes_fit(key)
        }
    return {}
