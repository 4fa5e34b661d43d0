"""A profile is a small safetensors file: energies and sketches as tensors, and versioned JSON in its metadata."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..basics import limits
from ..basics.errors import WeightloomError
from ..basics.json_text import parse_object
from ..files.containers.container import is_count, is_shape
from ..files.load import load
from ..files.memory import to_tensors
from ..files.saving.planned import Saved
from ..files.saving.save import save
from ..model.profile import Peaks, Profile
from ..model.sketch import HELD_OUT, RANK, Sketch
from ..model.state_dict import StateDict

_ENTRY, _SUFFIX, _SKETCH = "weightloom.profile", ".energy", ".sketch"
_VAST = 1e30  # no real sum of squares gets near it
_FORMAT = 2  # format 1 had no peaks and no sketches


def save_profile(
    profile: Profile,
    path: str | os.PathLike[str],
    if_exists: str = "number",
    dry_run: bool = False,
    *,
    avoid: Callable[[Path], object] | None = None,
) -> Saved:
    counts = {name: count for name, (_, count) in profile.energy.items()}
    record = {"format": _FORMAT, "shapes": profile.shapes, "influence": profile.influence, "tokens": counts}
    record["peaks"] = profile.peaks
    tensors = {name + _SUFFIX: total for name, (total, _) in profile.energy.items()}
    sharing = defaultdict(list)
    for name, sketch in profile.sketches.items():
        sharing[sketch].append(name)
    record["sketches"] = [{"layers": names, "tokens": sketch.tokens} for sketch, names in sharing.items()]
    tensors |= {names[0] + _SKETCH: sketch.matrix for sketch, names in sharing.items()}
    return save(
        StateDict.from_tensors(tensors, {_ENTRY: json.dumps(record)}),
        path,
        if_exists=if_exists,
        dry_run=dry_run,
        avoid=avoid,
    )


def load_profile(path: str | os.PathLike[str], name: str | None = None) -> Profile:
    file = load(path, name=name, side_files=False)
    if _ENTRY not in file.metadata:
        raise WeightloomError(f"{path} is no profile. Make one with Calibrate and Save Profile.")
    record = parse_object(file.metadata[_ENTRY], f"The profile in {path}")
    if record.get("format") not in (1, _FORMAT):
        raise WeightloomError(
            f"{path} is a profile of format {str(record.get('format'))[:20]}, and this Weightloom reads up to "
            f"format {_FORMAT}. Update Weightloom."
        )
    try:
        return _profile(record, file)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise WeightloomError(f"The profile in {path} is damaged. Calibrate and save it again.") from None


def _profile(record: dict[str, Any], file: StateDict) -> Profile:
    shapes = {name: tuple(shape) for name, shape in record["shapes"].items()}
    influence = {name: (float(total), count) for name, (total, count) in record["influence"].items()}
    for name in record["tokens"]:
        rows, columns = shapes[name]
        if file.tensors[name + _SUFFIX].shape not in ((1, columns), (rows, 1)):
            raise ValueError
    tensors = to_tensors(StateDict({name: file.tensors[name + _SUFFIX] for name in record["tokens"]}))
    energy = {name: (tensors[name].float(), count) for name, count in record["tokens"].items()}
    sums = [*influence.values(), *((float(end), count) for total, count in energy.values() for end in total.aminmax())]
    peaks = {
        name: Peaks(float(peak), float(total), count) for name, (peak, total, count) in record.get("peaks", {}).items()
    }
    sums += [(number, it.tokens) for it in peaks.values() for number in (it.largest, it.squares)]
    is_sound = all(0 <= total < math.inf and is_count(count) and count for total, count in sums)
    are_blocks = all(len(it) <= limits.KEY_LENGTH and it.rpartition(".")[2].isdecimal() for it in influence)
    if not (is_sound and are_blocks and all(map(is_shape, shapes.values()))):
        raise ValueError
    return Profile(shapes, influence, energy, peaks, _sketches(record, file, energy), file.provenance)


def _sketches(
    record: dict[str, Any], file: StateDict, energy: Mapping[str, tuple[torch.Tensor, int]]
) -> dict[str, Sketch]:
    entries = {it["layers"][0]: it for it in record.get("sketches", [])}
    matrices = to_tensors(StateDict({first: file.tensors[first + _SKETCH] for first in entries}))
    sketches: dict[str, Sketch] = {}
    for first, entry in entries.items():
        matrix, (total, _) = matrices[first].bfloat16(), energy[first]
        sketch = Sketch(matrix, entry["tokens"], is_transposed=len(total) > 1)
        fits = all(energy[name][0].shape == total.shape for name in entry["layers"])
        fits &= matrix.shape == (1 + HELD_OUT + RANK, total.numel())
        if not (
            fits and is_count(sketch.tokens) and sketch.tokens and matrix.abs().max() < _VAST and sketch.rest.min() >= 0
        ):
            raise ValueError
        sketches |= dict.fromkeys(entry["layers"], sketch)
    return sketches
