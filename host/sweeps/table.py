"""The files of one Save as a table, for the node and for a model card."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ... import core
from ...core.basics.source_file import SourceFile
from ...core.basics.wording import size_text
from ...core.engine import Progress
from ...core.files.listing import is_weights
from ...core.files.shards import is_index
from ...core.fusion import stream_together
from ...core.measure.compare import plan_comparison
from ...core.ops.cast import unrounded
from ..recipes.fingerprints import sha256


@dataclass(frozen=True)
class Row:
    name: str
    size: str
    error: str = ""
    sha256: str = ""

    def __str__(self) -> str:
        parts = (
            self.size,
            self.error and f"error of the weights {self.error}",
            self.sha256 and f"SHA-256 {self.sha256}",
        )
        return ", ".join(filter(None, parts))


def measured(saves: Sequence[tuple[core.StateDict, core.Saved]], progress: Progress) -> list[list[Row]]:
    """For each save, a row for each file of weights, with its hash and the error of what was really written."""
    exact, comparisons = [unrounded(state_dict) for state_dict, _ in saves], {}
    errors = ["unknown"] * len(saves)
    for place, (_, saved) in enumerate(saves):
        with suppress(core.WeightloomError):  # some formats can only be copied
            comparisons[place] = plan_comparison(exact[place], core.load(saved.path))
    with suppress(core.WeightloomError):  # NaN was copied
        found = stream_together([(steps, lambda *_: None) for steps, _ in comparisons.values()], progress)
        for (place, (_, conclude)), findings in zip(comparisons.items(), found, strict=True):
            errors[place] = _error_text(exact[place], conclude(findings).total.relative_error)
    return [_rows(saved, error, progress) for (_, saved), error in zip(saves, errors, strict=True)]


def _error_text(exact: core.StateDict, error: float) -> str:
    percent = round(100 * error, 4)
    if not any(exact.tensors[key].narrow_source for key in exact.anatomy.learned):  # what that lost cannot be measured
        return f"{percent:.3g}%"
    return f"{percent:.3g}% on top of its quantized source's" if percent else "that of its quantized source"


def _rows(saved: core.Saved, error: str, progress: Progress) -> list[Row]:
    files = [SourceFile.at(path) for path in _weights_in(saved.path)]
    names = (file.path.relative_to(saved.path.parent).as_posix() for file in files)
    return [Row(name, size_text(it.size), error, sha256(it, progress)) for name, it in zip(names, files, strict=True)]


def _weights_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(it for it in path.iterdir() if is_weights(it.name) and not is_index(it.name))


def markdown(rows: Sequence[Row]) -> str:
    cells = [["File", "Size", "Error of the weights", "SHA-256"], ["---"] * 4]
    cells += [
        [re.sub(r"([\[\]`*<>|&])", r"\\\1", it.name), it.size, it.error, it.sha256 and f"`{it.sha256}`"] for it in rows
    ]
    width = 4 if any(it.sha256 for it in rows) else 2
    return "".join(f"| {' | '.join(line[:width])} |\n" for line in cells)
