"""Which values made a result. ComfyUI runs a node once for each place in its lists, so the place tells."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any

from ... import host
from ...core import WeightloomError
from ...core.files.listing import is_weights
from ...core.files.shards import stem_of
from ...core.files.side_files import STANDARD_STEMS
from ..links import PRIMITIVES, SWEEP, Graph, ancestry, is_link
from ..recipes.cleaning import Cleaner
from ..recipes.places import secret_places
from .fields import field_users
from .values import Value, read_axis, require_within_limit

AXES = ("x", "y")
_PARTS_OF_A_PIPELINE = re.compile(r"unet|transformer(_\d)?|text_encoder(_\d)?|vae")


@dataclass(frozen=True)
class Setting:
    """One value of one axis."""

    sweep: str  # the node's id
    axis: str
    title: str  # the input that it is wired to; empty if that does not lead to this node
    value: Value
    is_secret: bool = False

    @cached_property
    def short(self) -> str:
        """The value in short and without secrets, for file names and captions, which get published."""
        text = "hidden" if self.is_secret else Cleaner().cleaned(self.value.text, is_free_text=False)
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
    """Add the sweep's values to any error's message."""
    try:
        yield
    except WeightloomError as error:
        if not cell_text(cell):
            raise
        raise WeightloomError(f"With {cell_text(cell)}: {error}") from error


def combinations(x: str, y: str) -> list[tuple[Value, ...]]:
    """Every pair of an `x` and a `y` value, row by row: `x` changes fastest."""
    across, down = read_axis(x, "x"), read_axis(y, "y")
    if not across:
        raise WeightloomError("`x` has no values. Type some, such as `0.2, 0.5, 0.8`.")
    require_within_limit(len(across) * len(down))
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


def typed_axes(graph: Graph, sweep: str) -> list[str]:
    """The texts of a Sweep's `x` and `y`. Empty if they come from a node that has not run yet."""
    texts = [graph[sweep]["inputs"].get(axis, "") for axis in AXES]
    for number, text in enumerate(texts):
        if is_link(text) and graph.get(text[0], {}).get("class_type") in PRIMITIVES:
            texts[number] = graph[text[0]]["inputs"].get("value", "")
    if any(map(is_link, texts)):
        texts = list(host.session().last_runs.recall(graph, sweep) or ())
    return list(map(str, texts))


def _cells(graph: Graph, sweep: str, among: list[str]) -> list[Cell]:
    if not (texts := typed_axes(graph, sweep)):
        return []
    secrets = secret_places(graph)
    titles = [_title(graph, sweep, axis, among) for axis in AXES]
    return [
        tuple(
            Setting(sweep, axis, title, value, (sweep, axis) in secrets)
            for axis, title, value in zip(AXES, titles, values, strict=False)
        )
        for values in combinations(*texts)
    ]


def _title(graph: Graph, sweep: str, axis: str, among: list[str]) -> str:
    names = [name for user, name in users(graph, sweep, axis) if user in among]
    names += [axis for user in field_users(graph, sweep, axis) if user in among]
    return next(("model" if name in ("checkpoint", "file") else name for name in names), "")


def field_values(cell: Cell) -> dict[str, str]:
    return {it.axis: it.value.text for it in reversed(cell)}


def relevant_settings(cell: Cell) -> Cell:
    """The settings that reach this node, without an axis that goes elsewhere, such as to a sampler's seed."""
    return tuple(it for it in cell if it.title)


def without_repeats(items: list[Item]) -> list[Item]:
    """Keep one of the items that differ only in an axis that does not reach this node."""
    if all(relevant_settings(it.cell) == it.cell for it in items):
        return items
    firsts: dict[Cell, Item] = {}
    for item in items:
        firsts.setdefault(relevant_settings(item.cell), item)
    return list(firsts.values())


def cell_text(cell: Cell) -> str:
    return ", ".join(map(str, relevant_settings(cell)))


def short_name(model: str) -> str:
    """A file's stem, or where every model has that stem, its folder's name."""
    path = PurePosixPath(model.replace("\\", "/"))
    if (stem := stem_of(path.name)) not in STANDARD_STEMS:
        return stem if path.name.endswith(".json") or "-of-" in path.name else path.stem
    return next((part for part in path.parts[-2:0:-1] if not _PARTS_OF_A_PIPELINE.fullmatch(part)), stem)
