"""Models by the names that workflows use: `folder/relative/path`."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path

from .. import core, host
from ..core import WeightloomError, find_models
from ..core.basics.wording import suggestion
from ..core.files.listing import is_weights, walk
from ..core.files.load import files_of
from ..core.files.paths import relative_parts
from ..core.files.shards import is_index
from .watch import digest, stamp

PROFILES = "weightloom_profiles"  # the folder of profiles, under `models` and under `output`
NOT_PICKED = "Pick a model."
_allowed: ContextVar[frozenset[str] | None] = ContextVar("allowed", default=None)
_SECOND_NAMES = {"unet_gguf": "diffusion_models", "clip_gguf": "text_encoders"}  # that ComfyUI-GGUF adds
_CLOCK_TICK_NS = 2 * 10**9  # the coarsest of any file system


def model_names(profiles: bool = False) -> list[str]:
    folders = {kind: roots for kind, roots in host.current().model_folders().items() if (kind == PROFILES) == profiles}
    folders = {kind: roots for kind, roots in folders.items() if kind not in _SECOND_NAMES}
    names = {f"{kind}/{entry}" for kind, roots in folders.items() for root in roots for entry in _models_in(root)}
    return sorted(names, key=str.casefold)


def _models_in(root: Path) -> list[str]:
    """The models under a root. ComfyUI asks several times a run, so they are cached until a folder or index changes."""
    stamps, models = host.session().listings.get(root, ({}, []))
    if stamps and all(stamp(path) == old for path, old in stamps.items()):
        return models
    started = time.time_ns()
    stamps = {path: stamp(path) for path in _deciding_paths(root)}
    models = find_models(root)
    # A second change within one tick would leave a folder's time as it is.
    is_settled = all(abs(started - it) > _CLOCK_TICK_NS for it in stamps.values() if isinstance(it, int))
    host.session().listings[root] = (stamps if is_settled else {}), models
    return models


def _deciding_paths(root: Path) -> Iterator[Path]:
    """The paths to watch: folders, indexes, and links that lead nowhere until a drive is plugged in."""
    for folder, _, files in walk(root):
        yield folder
        yield from (folder / name for name in files if is_index(name) or not os.path.exists(folder / name))


def aliases() -> Mapping[str, Path]:
    return host.current().aliases


def is_placeholder(name: str) -> bool:
    """Templates hold a phrase such as `pick a LoRA` in place of a name."""
    return name.startswith("pick ") and "/" not in name


def locate(name: str, suggest: bool = True) -> Path:
    if name in aliases():
        return aliases()[name]
    if is_placeholder(name):
        raise WeightloomError(NOT_PICKED)
    kind, *rest = relative_parts(name, "The model's name", "the model folders")
    tidy = "/".join([_SECOND_NAMES.get(kind, kind), *rest])
    allowed = _allowed.get()
    if allowed is None or tidy in allowed:
        for root in host.current().model_folders().get(kind, ()):
            path = root.joinpath(*rest)
            if rest and is_weights(path.name) and os.path.lexists(path):
                return path
    near = hint_for(tidy) if suggest else ""
    raise WeightloomError(f"There is no model {name} in the model folders.{near or ' Put it there, or pick another.'}")


def hint_for(missing: str) -> str:
    known = model_names(missing.startswith(PROFILES))
    moved = sorted((it for it in known if _shared_ending(missing, it)), key=lambda it: -_shared_ending(missing, it))
    return f" Did you mean {' or '.join(moved[:3])}?" if moved else suggestion(missing, known)


def _shared_ending(one: str, other: str) -> int:
    """How many of their last names two paths share."""
    pairs = zip(*(reversed(path.casefold().split("/")) for path in (one, other)), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))


def has_own_folder(name: str) -> bool:
    """Whether the model owns the files beside it. One that lies directly in `checkpoints` does not."""
    return len(relative_parts(name, "The model's name", "the model folders")) > 2


def load(name: str) -> core.StateDict:
    return core.load(locate(name), name=name, side_files=has_own_folder(name))


def state_of(checkpoint: str) -> str:
    """A digest that changes with any of the model's files."""
    try:
        return digest(files_of(locate(checkpoint, suggest=False), has_own_folder(checkpoint)))
    except WeightloomError:
        return "broken"  # the run will say how


@contextmanager
def only_listed() -> Iterator[None]:
    """Within this, `locate` finds nothing but what the drop-down lists."""
    token = _allowed.set(frozenset(model_names() + model_names(profiles=True)))
    try:
        yield
    finally:
        _allowed.reset(token)
