"""What a recipe calls a file that was given by its path. The recipe gets published, and the path may be private."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from ..core import WeightloomError, load
from ..core.files.saving.target import folder_for
from ..core.files.shards import find_set, is_index, stem_of
from ..core.files.side_files import find_side_files
from .host import IN_OUTPUT, OLDER_NAMES, FolderHost, default_base

_KINDS = {kind: kind for kind in (*IN_OUTPUT, "diffusers", "controlnet", "clip_vision", "embeddings")}
_KINDS |= {older: kind for kind, older in OLDER_NAMES.items()}


def names_for(entry: Path) -> Iterator[str]:
    """Names to try for a file: those that Load would list, then numbered ones in the folder for its content."""
    kind = "checkpoints"
    has_side_files = bool(find_side_files(entry))
    is_set = is_index(entry.name)
    with suppress(WeightloomError):  # its Load says what is wrong
        files = find_set(entry)
        entry, is_set = files.entry.path, is_set or len(files.shards) > 1
        kind = _KINDS[folder_for(load(entry))]
    for listed in _listed_names(entry):
        if listed.count("/") > 1 or not has_side_files:  # Load takes side files only from a model's own folder
            yield listed.replace("\\", "/")
    name = entry.name.replace("\\", "/")  # as Load reads a name
    stem = stem_of(name)
    yield f"{kind}/{stem}/{name}" if has_side_files or is_set else f"{kind}/{name}"
    yield from (f"{kind}/{stem}_{number}/{name}" for number in count(2))


def _listed_names(entry: Path) -> Iterator[str]:
    for folder in entry.parents:
        base, within = folder.parent.parent, entry.relative_to(folder).as_posix()
        is_comfy = os.path.isfile(base / "folder_paths.py")
        if folder.parent.name == "models" and (folder.name in _KINDS or is_comfy):
            yield f"{_KINDS.get(folder.name, folder.name)}/{within}"
        if folder.parent.name == "output" and folder.name in IN_OUTPUT.values() and os.path.isdir(base / "models"):
            yield f"{_KINDS[folder.name]}/{within}"
    real = Path(os.path.realpath(entry.parent), entry.name)  # a model folder may be a link to another drive
    for kind, roots in FolderHost(default_base() / "models", default_base() / "output").model_folders().items():
        for root in (Path(os.path.realpath(it)) for it in roots if kind in _KINDS):
            if real.is_relative_to(root):
                yield f"{_KINDS[kind]}/{real.relative_to(root).as_posix()}"
