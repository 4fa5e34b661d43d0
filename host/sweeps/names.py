"""The names of a sweep's files."""

import re
from collections.abc import Sequence
from itertools import count

from ...core import StateDict, WeightloomError
from ...core.files.listing import is_weights
from ...core.files.shards import stem_of
from ...core.model.provenance import Provenance
from .grid import Cell, Setting, relevant_settings, short_name

_FIELD = re.compile(r"\{(x|y|model)\}")
_LONGEST_VALUE = 60  # bytes


def name_for(filename: str, cell: Cell, state_dict: StateDict) -> str:
    """The file name for one result. A value that `filename` has no field for is appended."""
    used = set(_FIELD.findall(filename))
    placed = [next((it for it in cell if it.axis == axis), None) for axis in used]
    if "model" in used:
        placed.append(_model(cell))
    unplaced = [it for it in relevant_settings(cell) if it not in placed and it.title != "filename"]
    added = "".join(f"_{_safe(it.short)}" for it in unplaced)
    return filled_in(_with_ending(filename, added), cell, _model_name(state_dict.provenance))


def filled_in(filename: str, cell: Cell, model: str = "") -> str:
    """Fill in `{x}`, `{y}` and `{model}`, so that no value can name a parent folder or a hidden one."""
    fields = {it.axis: it.short for it in reversed(cell)}
    if swept := _model(cell):
        model = swept.short
    if model:
        fields["model"] = model
    if empty := [name for name in _FIELD.findall(filename) if name not in fields]:
        axis = "models" if empty[0] == "model" else f"values in `{empty[0]}`"
        raise WeightloomError(
            f"`filename` has {{{empty[0]}}}, but no Sweep with {axis} leads to this node. Take it out of the name, or "
            "wire such a Sweep into a node before this one."
        )
    return _FIELD.sub(lambda it: _safe(fields[it[1]]), filename)


def _model(cell: Cell) -> Setting | None:
    return next((it for it in cell if is_weights(it.value.text)), None)


def distinct(names: Sequence[str]) -> list[str]:
    """Number the names that clash, ignoring case, as some drives do."""
    taken: dict[str, str] = {}
    for name in names:
        numbered = (_with_ending(name, f"_{number}" if number > 1 else "") for number in count(1))
        free = next(it for it in numbered if _split(it)[0].casefold() not in taken)
        taken[_split(free)[0].casefold()] = free
    return list(taken.values())


def _model_name(provenance: Provenance) -> str:
    names = sorted(it.name for it in provenance.sources if it.name and stem_of(it.path.name) == provenance.stem)
    return short_name(names[0]) if names else provenance.stem


def _safe(text: str) -> str:
    cut = re.sub(r"[^\w.+%-]+", "_", text).encode()[:_LONGEST_VALUE].decode(errors="ignore")
    return re.sub(r"^\.(?=[0-9])", "0.", cut).strip("._") or "_"


def _split(name: str) -> tuple[str, str]:
    stem, dot, extension = name.strip().rpartition(".")
    return (stem, dot + extension) if is_weights(name.strip()) else (name.strip(), "")


def _with_ending(name: str, ending: str) -> str:
    return ending.join(_split(name))
