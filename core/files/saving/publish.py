"""Giving a finished save its name. Whatever stands in the way, the result is not thrown away."""

import os
from collections.abc import Mapping
from pathlib import Path

from ...basics.errors import WeightloomError
from .moves import move_if_free, patiently
from .staging import StagingFolder
from .target import SaveTarget

_UNFINISHED = ".weightloom"  # not `.partial`, which a side file's own name may end in


def unfinished_paths(staging: StagingFolder, target: SaveTarget) -> dict[str, Path]:
    """Where to write each file. None has a model's name, since ComfyUI's lists look into hidden folders."""
    if not target.is_folder:
        return {"": staging.files / "0.partial"}
    return {name: staging.new_folder / f"{name}{_UNFINISHED}" for name in target.files}


def publish(staging: StagingFolder, paths: Mapping[str, Path], target: SaveTarget) -> Path:
    result = staging.new_folder if target.is_folder else paths[""]
    try:
        _name_files(staging, paths)
        return _move_into_place(staging, result, target)
    except WeightloomError as error:
        cause = str(error)
    except OSError as error:
        cause = f"The result could not be named {target.path}: {error.strerror or error}. A program may be using it."
    try:
        staging.put_back()
        _name_files(staging, paths)
        kept = next(name for name in target.free_names() if name != target.path and move_if_free(result, name))
    except OSError:
        staging.keep()
        raise WeightloomError(f"{cause} {_left_in(staging, result, paths, target)}") from None
    raise WeightloomError(f"{cause} Nothing was replaced, and the finished model is kept as {kept}. Use or rename it.")


def _name_files(staging: StagingFolder, paths: Mapping[str, Path]) -> None:
    for name in reversed(list(paths)):  # the first shard last, so that the set is whole once it shows
        if name and paths[name].exists():
            patiently(os.rename, paths[name], staging.new_folder / name)


def _move_into_place(staging: StagingFolder, result: Path, target: SaveTarget) -> Path:
    if target.if_exists == "number":
        return next(name for name in target.free_names() if move_if_free(result, name))
    if target.if_exists == "stop":
        if not move_if_free(result, target.path):
            raise WeightloomError(f"{target.path} appeared during the save.")
    elif target.is_folder:
        staging.replace_folder(target.path, target.check_arrivals)
    else:
        staging.replace_file(result, target.path)
    return target.path


def _left_in(staging: StagingFolder, result: Path, paths: Mapping[str, Path], target: SaveTarget) -> str:
    text = f"The finished model is kept as {result}. Move it out of that folder, and name it like {target.path.name}."
    if target.is_folder and any(path.exists() for path in paths.values()):
        text += f" Take `{_UNFINISHED}` off the end of the names in it."
    for old in staging.old_folders():
        text += f" The old model is in {old}, and the next save into {target.path.parent} puts it back."
    return text
