"""Where a save goes under the output folder, and how its report names it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import core, host
from ..core.files.paths import relative_parts, require_portable
from ..core.files.saving.target import folder_for
from .sweeps.table import Row
from .watch import stamp


def path_for(state_dict: core.StateDict, filename: str) -> Path:
    folders = [] if "/" in filename or "\\" in filename else [folder_for(state_dict)]
    return host.current().output_folder().joinpath(*folders, *filename_parts(filename))


@dataclass(frozen=True)
class Written:
    saved: core.Saved
    rows: Sequence[Row]  # if it was measured


def earlier(state_dict: core.StateDict, request: str) -> Written | None:
    """An earlier save of the same result, if intact. ComfyUI reruns a Save when any file of that name goes."""
    written, stamps = host.session().saves.get(state_dict, {}).get(request, (None, {}))
    return written if all(stamp(path) == old for path, old in stamps.items()) else None


def remember(state_dict: core.StateDict, request: str, written: Written) -> None:
    host.session().saves.setdefault(state_dict, {})[request] = written, {it: stamp(it) for it in _files(written.saved)}


def watch(node: str, filename: str, saved: core.Saved) -> None:
    for name in (filename, None):  # `IS_CHANGED` is not told a name that comes by wire
        host.session().watch.record((node, name), _files(saved))


def changes(node: str, filename: str | None) -> str:
    return host.session().watch.changes((node, filename))


def _files(saved: core.Saved) -> list[Path]:
    return [saved.path, *saved.path.glob("*")]


def report_of(saved: core.Saved) -> core.Report:
    (verb, _), *rows = saved.report.rows
    warnings = [
        f"{other} has the same name, so a loader may open that one instead. Rename one of the two."
        for other in host.current().namesakes(saved.path)
    ]
    return replace(
        saved.report,
        view={"saved": [viewed_file(saved.path)]},
        rows=[(verb, host.current().shown(saved.path)), *rows],
        warnings=[*saved.report.warnings, *warnings],
    )


def viewed_file(path: Path) -> str:
    """The file by which the editor tells whether a save is still there. Of a folder, it is the largest."""
    largest = max(filter(Path.is_file, path.glob("*")), key=os.path.getsize, default=path)
    return Path(os.path.relpath(largest, host.current().output_folder())).as_posix()


def filename_parts(filename: str) -> list[str]:
    parts = relative_parts(filename.strip(), "`filename`", "the output folder")
    require_portable(parts, "`filename`")
    if hidden := [part for part in parts if part.startswith(".")]:
        raise core.WeightloomError(f"`filename` has the hidden name {hidden[0]!r}. Leave out its leading dot.")
    return parts
