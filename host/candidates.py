"""The models that Find Ingredients looks through."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from .. import core
from ..core.basics.wording import some, suggestion
from ..core.engine import Progress
from . import catalogue
from .watch import digest, stamp


def listed(among: str) -> dict[str, Path]:
    """The listed models that `among` names, each by its name, its folder, or the end of its name. `*` is a wildcard."""
    names = catalogue.model_names()
    chosen = [] if among.strip() else names
    for line in filter(None, (it.strip().strip('"') for it in among.replace("\\", "/").splitlines())):
        for entry in [line] if _named(line, names) else filter(None, map(str.strip, re.split("[,;]", line))):
            if not (found := _named(entry, names)):
                raise core.WeightloomError(
                    f"`among` has `{entry[:200]}`, which is no listed model or folder.{suggestion(entry, names)} Write "
                    "names as Load shows them, or leave it empty."
                )
            chosen += found
    return {name: catalogue.locate(name) for name in chosen}


def state_of(among: str) -> str:
    """A digest that changes when one of those models does, or when one comes or goes."""
    try:
        return digest(map(stamp, listed(among).values()))
    except core.WeightloomError:
        return "broken"  # the run will say how


def _named(entry: str, names: list[str]) -> list[str]:
    wanted = f"/{entry.strip('/')}/".casefold()
    pattern = f"*{wanted.replace('[', '[[]')}*"
    return [
        it for it in names if any(fnmatchcase(f"/{name}/".casefold(), pattern) for name in (it, it.rpartition(".")[0]))
    ]


def search(model: core.StateDict, paths: Mapping[str, Path], progress: Progress | None) -> core.Ingredients:
    """Look through these files. One that cannot be opened is only reported."""
    unreadable = []

    def candidates() -> Iterator[core.StateDict]:
        for name, path in paths.items():
            if progress:
                progress(0, 100)
            try:
                yield core.load(path, name=name, side_files=False)
            except core.WeightloomError:
                unreadable.append(name)

    found = core.find_ingredients(model, candidates(), progress=progress)
    if unreadable:
        found.report.add("Could not open", some(unreadable))
    return found
