import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from statistics import median
from typing import NamedTuple, TypeVar

import torch

from ..basics.errors import WeightloomError
from ..basics.report import Report
from ..basics.wording import counted, ranges_text, shape_text, some
from ..families.spellings.table import Shapes
from .anatomy import Stack
from .block_map import BlockMap
from .matching import plain_name
from .provenance import Provenance
from .sketch import Sketch
from .state_dict import StateDict

Total = TypeVar("Total", float, torch.Tensor)
T = TypeVar("T")
_TYPICAL_CREST, _TYPICAL_TOKEN_CREST = 20, 13  # the medians over the layers of SmolLM2
OLDER_PROFILE = "run Calibrate again, and Quantize can round with up to half the error"
_BLOCK_NUMBER = re.compile(r"(0|[1-9][0-9]{0,5})(?![^.])")


class Peaks(NamedTuple):
    """The largest magnitudes among a layer's inputs."""

    largest: float
    squares: float  # the sum over tokens of each one's squared peak
    tokens: int

    def joined(self, other: "Peaks") -> "Peaks":
        return Peaks(max(self.largest, other.largest), self.squares + other.squares, self.tokens + other.tokens)


@dataclass(frozen=True)
class LayerInputs:
    energy: torch.Tensor  # the mean square of each channel, shaped to multiply the weight
    peak: float
    token_peak_energy: float  # the mean square of a token's peak
    tokens: int = 0

    @classmethod
    def typical(cls, energy: torch.Tensor) -> "LayerInputs":
        """For a layer whose peaks were not measured."""
        mean = float(energy.mean())
        return cls(energy, _TYPICAL_CREST * mean**0.5, _TYPICAL_TOKEN_CREST**2 * mean)

    @property
    def crest(self) -> float:
        """The peak over the root mean square."""
        return self.peak / (float(self.energy.mean()) ** 0.5 or 1)


@dataclass(frozen=True, eq=False, repr=False)
class Profile:
    """Activation statistics from Calibrate, as sums and counts so that profiles add up. Names have no prefix."""

    shapes: Shapes  # of the linear weights inside blocks: what a model is recognised by
    influence: Mapping[str, tuple[float, int]]  # by block: 1 - cosine of its input and output
    energy: Mapping[str, tuple[torch.Tensor, int]]  # by weight: squared inputs, shaped to multiply the weight
    peaks: Mapping[str, Peaks] = field(default_factory=dict)  # by weight; a profile of format 1 has none
    sketches: Mapping[str, Sketch] = field(default_factory=dict)  # the same; layers with one input share one
    provenance: Provenance = field(default_factory=Provenance)

    def __add__(self, other: "Profile") -> "Profile":
        self.require_same_model(other)
        influence, energy = _added(self.influence, other.influence), _added(self.energy, other.energy)
        peaks = _joined(self.peaks, other.peaks, Peaks.joined)
        sketches = _joined(self.sketches, other.sketches, cache(Sketch.__add__))  # so that shared ones stay shared
        return Profile(self.shapes, influence, energy, peaks, sketches, self.provenance.joined(other.provenance))

    def require_same_model(self, other: "Profile") -> None:
        _require_alike(self.shapes, other.shapes, "The two profiles are of different models")

    def block_influence(self, state_dict: StateDict, stack: Stack) -> dict[int, float]:
        """The mean influence of each measured block of a stack."""
        influence = self._fitted_to(state_dict).influence
        sums = {block: influence.get(plain_name(stack.component, f"{stack.name}.{block}")) for block in stack.blocks}
        return {block: found[0] / found[1] for block, found in sums.items() if found}

    def input_energies(self, state_dict: StateDict, keys: Sequence[str], report: Report) -> dict[str, torch.Tensor]:
        """Each layer's mean squared inputs. One that was not measured counts as a typical one of its kind."""
        profile = self._fitted_to(state_dict)
        means = {name: total / count for name, (total, count) in profile.energy.items()}
        names = {key: plain_name(state_dict.anatomy.component_of[key], key) for key in keys}
        if unmeasured := [key for key in keys if names[key] not in means and names[key] in profile.shapes]:
            report.warn(
                f"The profile has no measure of {counted(len(unmeasured), 'layer')}, taken to be typical: "
                f"{some(unmeasured)}. If your pictures use them, calibrate again with inputs that do."
            )
        if not means:
            return {}
        levels: dict[str, list[float]] = defaultdict(list)
        for name, mean in means.items():
            levels[_kind(name)].append(float(mean.mean()))
        typical = {kind: median(found) for kind, found in levels.items()}
        overall = median(level for found in levels.values() for level in found)
        return {
            key: means[name] if name in means else torch.full((1, 1), typical.get(_kind(name), overall))
            for key, name in names.items()
        }

    def measured_inputs(self, state_dict: StateDict) -> dict[str, LayerInputs]:
        """By key, for the layers whose peaks were measured."""
        profile, inputs = self._fitted_to(state_dict), {}
        for key, name in _main_names(state_dict).items():
            if name in profile.peaks and name in profile.energy:
                (total, count), peaks = profile.energy[name], profile.peaks[name]
                inputs[key] = LayerInputs(total / count, peaks.largest, peaks.squares / peaks.tokens, peaks.tokens)
        return inputs

    def sketches_for(self, state_dict: StateDict) -> dict[str, Sketch]:
        """By key, for the layers that have one."""
        sketches = self._fitted_to(state_dict).sketches
        return {key: sketches[name] for key, name in _main_names(state_dict).items() if name in sketches}

    def check(self, state_dict: StateDict) -> None:
        """Raise unless the profile fits the model. Only names and shapes count: fine-tunes and pruned copies pass."""
        self._fitted_to(state_dict)

    def _fitted_to(self, state_dict: StateDict) -> "Profile":
        """Renumber the profile's blocks as Prune has the model's, and check that it then fits."""
        profile = self
        records = state_dict.provenance.renumbered
        for stack in (it for it in state_dict.anatomy.stacks if it.name in records):
            start = plain_name(stack.component, f"{stack.name}.")
            numbers = {name.removeprefix(start).partition(".")[0] for name in profile.shapes if name.startswith(start)}
            is_main = stack.component is state_dict.anatomy.blocks[0].stack.component
            if is_main and (blocks := records[stack.name].map_from(len(numbers))):
                profile = replace(
                    profile,
                    shapes=_renumbered(profile.shapes, start, blocks),
                    influence=_renumbered(profile.influence, start, blocks),
                    energy=_renumbered(profile.energy, start, blocks),
                    peaks=_renumbered(profile.peaks, start, blocks),
                    sketches=_renumbered(profile.sketches, start, blocks),
                )
        claim = f"The profile is of another model than {state_dict.name}"
        shapes = linear_shapes(state_dict)
        if shapes != profile.shapes and any(it.family.is_convertible for it in state_dict.anatomy.of_kind("diffusion")):
            raise WeightloomError(
                f"The profile does not fit {state_dict.name}, which has diffusers' names. Calibrate measures a model "
                "under ComfyUI's: put To Comfy Keys after its Load."
            )
        _require_alike(profile.shapes, shapes, claim)
        return profile

    @property
    def report(self) -> Report:
        means = {name: total / count for name, (total, count) in self.influence.items()}
        report = Report([("Measured", f"{counted(len(means), 'block')}, {counted(len(self.energy), 'linear layer')}")])
        if unmeasured := [name for name in self.shapes if name not in self.energy]:
            report.add("Did not run", f"{counted(len(unmeasured), 'linear layer')}: {some(unmeasured, 2)}")
        if self.energy and not self.sketches:
            report.add("Older profile", OLDER_PROFILE)
        stacks: dict[str, list[int]] = {}
        for name in sorted(means, key=means.__getitem__)[:5]:
            stacks.setdefault(name.rpartition(".")[0], []).append(int(name.rpartition(".")[2]))
        for name, blocks in stacks.items():
            report.add("Least influence", f"{name}: {ranges_text(sorted(blocks))}")
        width = max(map(len, means), default=0)
        report.detail = [f"{name:<{width}}  {mean:.3g}" for name, mean in means.items()]
        return report

    def __repr__(self) -> str:
        return f"<Profile: {counted(len(self.influence), 'block')}>"


def linear_shapes(state_dict: StateDict) -> Shapes:
    """The shapes of the linear weights in the main component's blocks."""
    anatomy = state_dict.anatomy
    main = [block for block in anatomy.blocks if block.stack.component is anatomy.blocks[0].stack.component]
    return {
        plain_name(block.stack.component, key): state_dict.tensors[key].shape
        for block in main
        for key in block.keys
        if key in anatomy.matrices
    }


def _main_names(state_dict: StateDict) -> dict[str, str]:
    """For each key of the component that a profile measures, its name there."""
    if not state_dict.anatomy.blocks:
        return {}
    main = state_dict.anatomy.blocks[0].stack.component
    return {key: plain_name(main, key) for key in main.keys}


def _renumbered(named: Mapping[str, T], start: str, blocks: BlockMap) -> dict[str, T]:
    """Renumber the names that begin with `start`. One with no block number after `start` is dropped."""
    result = {}
    for name, value in named.items():
        if not name.startswith(start):
            result[name] = value
        elif number := _BLOCK_NUMBER.match(name, len(start)):
            result |= dict.fromkeys(blocks.new_names(name, slice(*number.span())), value)
    return result


def _kind(name: str) -> str:
    """A layer's name without its block's number."""
    parts = name.split(".")
    block = next((index for index, part in enumerate(parts) if part.isdecimal()), len(parts))
    return ".".join(parts[:block] + parts[block + 1 :])


def _require_alike(ours: Shapes, theirs: Shapes, claim: str) -> None:
    def text(shapes: Shapes, name: str) -> str:
        return shape_text(shapes[name]) if name in shapes else "absent"

    if differing := [name for name in {**ours, **theirs} if ours.get(name) != theirs.get(name)]:
        found = some(
            [f"{name} is {text(ours, name)} in one and {text(theirs, name)} in the other" for name in differing], 2
        )
        raise WeightloomError(f"{claim}: {found}. Calibrate this model, or the one that it was pruned from.")


def _added(
    one: Mapping[str, tuple[Total, int]], other: Mapping[str, tuple[Total, int]]
) -> dict[str, tuple[Total, int]]:
    return _joined(one, other, lambda a, b: (a[0] + b[0], a[1] + b[1]))


def _joined(one: Mapping[str, T], other: Mapping[str, T], join: Callable[[T, T], T]) -> dict[str, T]:
    return {**one, **other, **{name: join(one[name], other[name]) for name in one if name in other}}
