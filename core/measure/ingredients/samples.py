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
from ...steps.pieces import part_of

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
        keys = sorted(sorted(keys, key=_scattered)[:_MOST_TENSORS], key=keys.index)

        self.names, self.tensors = [model.name], [{key: own[key] for key in keys}]
        self.unreadable: list[str] = []  # the errors of the candidates that were left out for them
        for candidate in candidates:
            if len(partners := _partners(model, keys, candidate)) >= _LEAST_IN_COMMON * len(keys):
                self.names.append(candidate.name)
                self.tensors.append(partners)
        self.keys = [key for key in keys if all(key in it for it in self.tensors)]
        self.blocks = [str(anatomy.block_of.get(key, OUTSIDE)) for key in self.keys]
        self.sizes = torch.tensor([own[key].numel for key in self.keys], dtype=torch.float64)

    def read(self, check_in: Callable[[float], None]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each tensor, the inner products of all the models' strips, and their length. Then some of its values."""
        by_block = defaultdict(list)
        for key, block in zip(self.keys, self.blocks, strict=True):
            by_block[block].append(key)
        grams, counts, values, damaged = {}, {}, [], set()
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
                grams[key], counts[key] = matrix @ matrix.T, matrix.shape[1]
                values.append(strips[0][key][:1024].clone())

        sound = [number for number in range(len(self.names)) if number not in damaged]
        self.names, self.tensors = [self.names[it] for it in sound], [self.tensors[it] for it in sound]
        stacked = torch.stack([grams.pop(key)[sound][:, sound] for key in self.keys])
        return stacked, torch.tensor([counts[key] for key in self.keys], dtype=torch.float64), torch.cat(values)

    def rows(self, key: str, count: int, numbers: Sequence[int]) -> torch.Tensor:
        """The first rows of a tensor in each of these models."""
        length = count * self.tensors[0][key].numel // self.tensors[0][key].rows
        found = _finite({str(it): part_of(self.tensors[it][key].values, 0, length) for it in numbers})
        return torch.stack(list(found.values())).view(len(numbers), count, -1)

    def _strips(self, number: int, keys: list[str], share: float) -> dict[str, torch.Tensor]:
        """One run of each tensor, since a disk is slow to seek. Its place differs, to meet q, k and v alike."""
        steps = {}
        for key in keys:
            tensor = self.tensors[number][key]
            length = max(int(share * tensor.numel), _RUN // 4)
            start = _scattered(key) % (tensor.numel - length) // _RUN * _RUN
            steps[key] = part_of(tensor.values, start, start + length)
        return _finite(steps)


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
