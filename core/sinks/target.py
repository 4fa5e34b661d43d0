"""Where a save goes, and what it may replace."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from itertools import count
from pathlib import Path

from ..disk.listing import is_weights, models_among
from ..disk.side_files import STANDARD_STEMS
from ..errors import WeightloomError
from ..formats import CONTAINERS, Container
from ..formats.shards import stem_of
from ..source_file import SourceFile
from ..state_dict import StateDict
from ..wording import size_text, some

IF_EXISTS = ("number", "stop", "replace")
_FOLDERS = {"lora": "loras", "vae": "vae", "text": "clip"}


def folder_for(state_dict: StateDict) -> str:
    """The folder under ComfyUI's output folder in which the stock loader for this content looks."""
    kinds = {component.kind for component in state_dict.anatomy.components} - {"other", "ema"}
    if "diffusion" in kinds or len(kinds) != 1:
        return "checkpoints" if len(kinds) > 1 else "diffusion_models"
    return _FOLDERS[kinds.pop()]


def candidates(path: Path, container: Container, as_folder: bool) -> Iterator[Path]:
    """`name`, `name_2`, `name_3`, and so on. Only a true extension is changed."""
    if not path.name:
        raise WeightloomError(f"{path} names no file to save to. Add a name.")
    is_known = any(path.suffix.lower() in other.extensions for other in CONTAINERS.values())
    stem = path.stem if is_known else path.name
    extension = "" if as_folder else path.suffix if path.suffix in container.extensions else container.extensions[0]
    return (path.with_name(f"{stem}{f'_{number}' if number > 1 else ''}{extension}") for number in count(1))


def taken(target: Path) -> WeightloomError:
    return WeightloomError(f"{target} exists. Choose another name, or set `if_exists` to `number` or `replace`.")


def check_target(target: Path, if_exists: str, names: Collection[str], sources: Iterable[SourceFile]) -> None:
    """`names` are the files that a saved folder will hold."""
    if if_exists == "number" or not os.path.lexists(target):
        return
    real = Path(os.path.realpath(target))
    for source in sources:
        if source.path.is_relative_to(target) or Path(os.path.realpath(source.path)).is_relative_to(real):
            raise WeightloomError(f"{target} is read by this very graph ({source.path.name}). Save under another name.")
    if if_exists == "stop":
        raise taken(target)
    as_folder = "" not in names
    if target.is_dir() != as_folder and not target.is_symlink():
        raise WeightloomError(f"{target} is a {'file' if as_folder else 'folder'}. Choose another name.")
    if as_folder and not target.is_symlink() and (strangers := _strangers(target, names)):
        raise WeightloomError(
            f"{target} holds more than one saved model, and replacing it would delete {some(strangers)}. "
            "Choose another name, or move those away."
        )


def _strangers(folder: Path, names: Collection[str]) -> list[str]:
    """What is in a folder besides one model's weights and the files that we would write again."""
    stems = {*STANDARD_STEMS, *(stem_of(name) for name in names if is_weights(name))}
    files = sorted(
        Path(parent, name).relative_to(folder).as_posix()
        for parent, subfolders, plain in os.walk(folder)
        for name in (*plain, *(name for name in subfolders if os.path.islink(os.path.join(parent, name))))
    )
    models = models_among(folder, [name for name in files if "/" not in name])
    stem = stem_of(models[0]) if len(models) == 1 and stem_of(models[0]) in stems else None
    return [name for name in files if name not in names and not (is_weights(name) and stem_of(name) == stem)]


def check_space(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise WeightloomError(
            f"The save needs {size_text(nbytes)}, and {folder} has {size_text(free)} free. "
            "Make room, or save to another drive."
        )
