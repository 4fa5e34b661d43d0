"""The workflow that goes into one saved file, and what its report says of it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..core import WeightloomError
from ..core.basics.wording import counted, some
from .links import Graph, ancestry, label_of
from .recipes.cleaning import cleaner_for, public_graph
from .recipes.drawing import Widgets, labelled_secrets, redrawn
from .recipes.places import NodeInput, pieces_of_secrets, secret_places
from .sweeps.grid import Cell, users
from .sweeps.pinning import narrowed_graph, pinned_graph, without_idle_axes

HOLDS, LEFT_OUT = "Workflow", "Kept private"  # the labels of its rows


@dataclass(frozen=True)
class Origin:
    """The Save node, and the workflow that it is in."""

    label: str
    node_id: str
    graph: Graph
    canvas: Any  # the same in the editor's format, with all else that is on it
    widgets: Widgets


@dataclass(frozen=True)
class Embedded:
    graph: Graph
    drawing: Any
    rows: list[tuple[str, str]]


def embedded_workflow(origin: Origin, cell: Cell, own_inputs: dict[str, Any], metadata: Mapping[str, str]) -> Embedded:
    """The cleaned workflow for one file. `own_inputs` are Save's inputs that make this file without the Sweep."""
    places = secret_places(origin.graph, labelled_secrets(origin.graph, origin.canvas))
    cleaner = cleaner_for(origin.graph, places)
    before = {it: origin.graph[it] for it in ancestry(origin.graph, [origin.node_id])}
    places |= pieces_of_secrets(before, cleaner.cleaned)
    # Inputs that a Sweep hands a secret to are as secret as its own, since its values are written into them.
    places |= {
        it
        for setting in cell
        if (setting.sweep, setting.axis) in places
        for it in users(origin.graph, setting.sweep, setting.axis)
    }
    pinned = pinned_graph(origin.graph, before, cell, origin.widgets)
    if cell:
        pinned[origin.node_id]["inputs"] |= own_inputs
    keeps_sweep = all(it.title and (it.sweep, it.axis) not in places for it in cell)

    def public(source: Graph) -> tuple[Graph, list[NodeInput]]:
        used = without_idle_axes(source, origin.node_id)
        return public_graph(used, origin.node_id, places, cleaner, origin.widgets, metadata)

    try:
        graph, changed = public(pinned)
        drawn, _ = public(narrowed_graph(origin.graph, cell) if keeps_sweep else pinned)
    except RecursionError:
        raise WeightloomError("The workflow is nested too deeply to be stored. Turn `embed_workflow` off.") from None
    drawing = redrawn(drawn, origin.canvas, origin.widgets, cleaner) if origin.canvas else None
    return Embedded(graph, drawing, _rows(graph, changed))


def _rows(graph: Graph, changed: list[NodeInput]) -> list[tuple[str, str]]:
    kinds = Counter(node["class_type"].removeprefix("Weightloom") for node in graph.values())
    names = [kind if count == 1 else f"{kind} ({count})" for kind, count in kinds.items()]
    text = f"in the file: {counted(len(graph), 'node')} up to this Save, with their settings: {some(names, 20)}"
    rows = [(HOLDS, text)]
    if changed:
        inputs = [f"`{name}` of {label_of(graph, node_id)}" for node_id, name in changed]
        rows.append((LEFT_OUT, f"a secret or a local path in {some(inputs, 12)}"))
    return rows
