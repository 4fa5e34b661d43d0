"""Where a save goes, and what it may replace."""

import errno
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...basics.errors import WeightloomError
from ...basics.source_file import SourceFile
from ...basics.wording import size_text, some
from ...model.state_dict import StateDict
from ..containers import CONTAINERS
from ..containers.container import Container
from ..listing import is_weights, models_among
from ..shards import is_index, stem_of
from ..side_files import GENERATED, STANDARD_STEMS
from .moves import numbered, patiently

IF_EXISTS = ("number", "stop", "replace")
_FOLDERS = {"lora": "loras", "vae": "vae", "text": "clip"}


def folder_for(state_dict: StateDict) -> str:
    """The folder under ComfyUI's output folder in which the stock loader for this content looks."""
    kinds = {component.kind for component in state_dict.anatomy.components} - {"other", "ema"}
    if "diffusion" in kinds or len(kinds) != 1:
        return "checkpoints" if len(kinds) > 1 else "diffusion_models"
    return _FOLDERS[kinds.pop()]


def candidates(path: Path, container: Container[Any], as_folder: bool) -> Iterator[Path]:
    """Generate the paths `name`, `name_2` and so on, with the container's extension. Only a known one is replaced."""
    if not path.name:
        raise WeightloomError(f"{path} names no file to save to. Add a name.")
    is_known = any(path.suffix.lower() in other.extensions for other in CONTAINERS.values())
    stem = path.stem if is_known else path.name
    extension = "" if as_folder else path.suffix if path.suffix in container.extensions else container.extensions[0]
    return numbered(path.parent, stem, extension)


class Losses:
    """Finds the source that replacing a file or folder would destroy, by whatever links either is reached."""

    def __init__(self, sources: Iterable[Path]) -> None:
        aliased = [(it, source) for source in sources for it in _aliases(source)]
        self._sources = {str(it).casefold(): (it, source) for it, source in aliased}
        self._within: dict[str, list[tuple[Path, Path]]] = defaultdict(list)
        for alias, source in aliased:
            for place in (alias, *alias.parents):
                self._within[str(place).casefold()].append((place, source))

    def by_replacing(self, path: Path) -> Path | None:
        for alias in _aliases(path):
            found = [(alias, *it) for it in self._within.get(str(alias).casefold(), ())]
            found += [(it, *around) for it in alias.parents if (around := self._sources.get(str(it).casefold()))]
            for one, other, source in found:
                with suppress(OSError):
                    if one == other or one.samefile(other):  # only the drive knows whether capitals matter
                        return source
        return None


def _aliases(path: Path) -> set[Path]:
    return {Path(os.path.abspath(path)), Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))}


class SaveTarget:
    """The path that a save will take, with its checks. `files` are the names in a saved folder, or "" for a file."""

    def __init__(
        self,
        path: Path,
        container: Container[Any],
        files: Collection[str],
        if_exists: str,
        avoid: Callable[[Path], object],
    ) -> None:
        self.files, self.if_exists = files, if_exists
        self.is_folder = "" not in files
        self._asked, self._container, self._avoid = path, container, avoid
        self._old_files: list[str] = []
        self.path = next(self.free_names() if if_exists == "number" else self._names())

    def free_names(self) -> Iterator[Path]:
        return (name for name in self._names() if not os.path.lexists(name) and not self._avoid(name))

    def check(self, sources: Iterable[SourceFile]) -> None:
        """Refuse before the work whatever is known to be in the way."""
        path = self.path
        if self.if_exists == "number" or not os.path.lexists(path):
            return
        if source := Losses(it.path for it in sources).by_replacing(path):
            raise WeightloomError(f"{path} is read by this very graph ({source.name}). Save under another name.")
        if self.if_exists == "stop":
            raise WeightloomError(f"{path} exists. Choose another name, or set `if_exists` to `number` or `replace`.")
        if path.is_symlink():
            return
        if path.is_file() if self.is_folder else path.is_dir():
            raise WeightloomError(f"{path} is a {'file' if self.is_folder else 'folder'}. Choose another name.")
        self._old_files = _files_in(path)
        if self.is_folder and (unexpected := _unexpected_files(path, self._old_files, self.files)):
            raise WeightloomError(
                f"{path} holds files that no earlier save seems to have put there, and replacing it would delete "
                f"{some(unexpected)}. Choose another name, or move those away."
            )

    def check_unused(self) -> None:
        """Refuse to replace files in use. Windows will not rename an open or mapped file, even to its own name."""
        if self.if_exists != "replace":
            return
        for file in (self.path / name for name in self._old_files):
            try:
                patiently(os.rename, file, file)
            except PermissionError:
                raise WeightloomError(
                    f"{file} is in use or protected, so it cannot be replaced. If ComfyUI has loaded it, restart "
                    "ComfyUI. Or set `if_exists` to `number`."
                ) from None
            except OSError:  # not every drive takes such a rename
                return

    def check_length(self, scratch: Path) -> None:
        """Try a path as long as the longest to come, within a folder beside the target."""
        name_length = max(1, len(self.path.name) - len(scratch.name) - 1)
        probe = scratch / ("x" * name_length) / re.sub("[^/]", "x", max(self.files, key=len))
        try:
            with suppress(FileNotFoundError):
                os.lstat(self.path)
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.touch()
        except OSError as error:
            if error.errno not in (errno.ENAMETOOLONG, errno.ENOENT, errno.EINVAL):  # Windows gives the last two
                raise
            raise WeightloomError(
                f"{self.path} is too long a path for this system. Choose a shorter name, or fewer folders."
            ) from None

    def check_arrivals(self, old: Path) -> None:
        """The folder to be replaced may hold only what `check` saw there, or the weights of a save like this one."""
        expected = {*self._old_files, *filter(is_weights, self.files)}
        found = [] if old.is_symlink() else _files_in(old)
        if arrivals := [name or old.name for name in found if name not in expected]:
            raise WeightloomError(f"{some(arrivals)} arrived at {self.path} during the save.")

    def _names(self) -> Iterator[Path]:
        return candidates(self._asked, self._container, self.is_folder)


def _files_in(path: Path) -> list[str]:
    """List a folder's files and links, recursively. A path that is itself a file gives the one name ""."""
    if path.is_file():
        return [""]
    return sorted(
        Path(parent, name).relative_to(path).as_posix()
        for parent, subfolders, plain in os.walk(path)
        for name in (*plain, *(name for name in subfolders if os.path.islink(os.path.join(parent, name))))
    )


def _unexpected_files(folder: Path, found: list[str], written: Collection[str]) -> list[str]:
    """What is in a folder besides one model and the files that we would write again."""
    others = [name for name in found if name not in written]
    models = models_among(folder, [name for name in found if "/" not in name])
    if len(models) != 1:
        return others
    stem = stem_of(models[0])
    known = {*STANDARD_STEMS, *(stem_of(name) for name in written if is_weights(name))}
    if not is_index(models[0]) and stem not in known:  # a lone file may be the only one in a folder such as `loras`
        return others
    return [name for name in others if not (stem_of(name) == stem if is_weights(name) else name in GENERATED)]


def check_space(folder: Path, nbytes: int) -> None:
    free = shutil.disk_usage(folder).free
    if free < nbytes:
        raise WeightloomError(
            f"The save needs {size_text(nbytes)}, and {folder} has {size_text(free)} free. "
            "Make room, or save to another drive."
        )
