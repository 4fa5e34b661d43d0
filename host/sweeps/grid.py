"""Which values made a result. ComfyUI runs a node once for each place in its lists, so the place tells."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from ... import host
from ...core import WeightloomError
from ...core.toolkit import STANDARD_STEMS, is_weights, stem_of
from ..links import Graph, ancestry, is_link
from .values import Value, read_axis, require_few

SWEEP, AXES = "WeightloomSweep", ("x", "y")
_PARTS_OF_A_PIPELINE = re.compile(r"unet|transformer(_\d)?|text_encoder(_\d)?|vae")


@dataclass(frozen=True)
class Setting:
    """One value of one axis."""

    sweep: str  # the node's id
    axis: str
    title: str  # the input that it is wired to; empty if that does not lead to this node
    value: Value

    @property
    def short(self) -> str:
        text = str(self.value.typed) if self.value.text.endswith("%") else self.value.text
        return short_name(text) if is_weights(text) else "; ".join(text.splitlines())

    def __str__(self) -> str:
        return f"{self.title} = {self.short}"


Cell = tuple[Setting, ...]


@dataclass(frozen=True)
class Item:
    """A node's inputs for one result."""

    inputs: dict[str, Any]
    cell: Cell


@contextmanager
def naming(cell: Cell) -> Iterator[None]:
    """An error says which values caused it."""
    try:
        yield
    except WeightloomError as error:
        if not cell:
            raise
        raise WeightloomError(f"With {described(cell)}: {error}") from error


def combinations(x: str, y: str) -> list[tuple[Value, ...]]:
    """Row by row: `x` changes fastest."""
    across, down = read_axis(x, "x"), read_axis(y, "y")
    if not across:
        raise WeightloomError("`x` has no values. Type some, such as `0.2, 0.5, 0.8`.")
    require_few(len(across) * len(down))
    return [(first, second) for second in down for first in across] or [(first,) for first in across]


def users(graph: Graph, sweep: str, axis: str) -> Iterator[tuple[str, str]]:
    """The nodes and the inputs that an axis is wired to."""
    for node_id, node in graph.items():
        yield from ((node_id, name) for name, it in node["inputs"].items() if it == [sweep, AXES.index(axis)])


def cells_for(graph: Graph, node_id: str) -> list[Cell]:
    """The settings behind each of a node's results. There are none if no Sweep leads to it."""
    before = ancestry(graph, [node_id])
    found = [_cells(graph, it, before) for it in before if graph[it]["class_type"] == SWEEP]
    longest = max(map(len, found), default=0)
    if len({len(cells) for cells in found} - {1}) > 1:
        raise WeightloomError(
            "Two Sweeps of different lengths meet here, and ComfyUI would pair their values off, not combine them. "
            "Use `x` and `y` of one Sweep."
        )
    return [sum((cells[index % len(cells)] for cells in found), ()) for index in range(longest)] if all(found) else []


def _cells(graph: Graph, sweep: str, among: list[str]) -> list[Cell]:
    texts: list[Any] = [graph[sweep]["inputs"].get(axis, "") for axis in AXES]
    if any(map(is_link, texts)):
        texts = list(host.session().last_runs.recall(graph, sweep) or ())
    if not texts:
        return []
    wired = (next((name for user, name in users(graph, sweep, axis) if user in among), "") for axis in AXES)
    titles = ["model" if name in ("checkpoint", "file") else name for name in wired]
    return [
        tuple(Setting(sweep, *it) for it in zip(AXES, titles, values, strict=False))
        for values in combinations(*map(str, texts))
    ]


def felt(cell: Cell) -> Cell:
    """Without an axis that goes elsewhere, such as the seeds of a sampler beside this node."""
    return tuple(it for it in cell if it.title)


def without_repeats(items: list[Item]) -> list[Item]:
    """Those that differ only in an axis that goes elsewhere are one."""
    if all(felt(it.cell) == it.cell for it in items):
        return items
    firsts: dict[Cell, Item] = {}
    for item in items:
        firsts.setdefault(felt(item.cell), item)
    return list(firsts.values())


def described(cell: Cell) -> str:
    return ", ".join(map(str, felt(cell)))


def short_name(model: str) -> str:
    """A file's stem, or where every model has that stem, its folder's name."""
    path = PurePosixPath(model.replace("\\", "/"))
    if (stem := stem_of(path.name)) not in STANDARD_STEMS:
        return stem if path.name.endswith(".json") or "-of-" in path.name else path.stem
    return next((part for part in path.parts[-2:0:-1] if not _PARTS_OF_A_PIPELINE.fullmatch(part)), stem)
