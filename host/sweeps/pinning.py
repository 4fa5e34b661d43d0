"""A workflow that makes one result of a sweep, and no other."""

from collections.abc import Container
from typing import Any

from ... import host
from ..links import SWEEP, Graph, ancestry
from ..recipes.drawing import Widgets
from .fields import field_users, filled_texts
from .grid import AXES, Cell, field_values, users


def pinned_graph(graph: Graph, among: Container[str], cell: Cell, widgets: Widgets) -> Graph:
    """The graph with the cell's values in place of the Sweep's wires, each in the type that its input takes."""
    pinned = _copy(graph)
    for setting in cell:
        for user, name in users(graph, setting.sweep, setting.axis):
            pinned[user]["inputs"][name] = setting.value.given_to(_kind(graph[user]["class_type"], name, widgets))
        for user in field_users(graph, setting.sweep, setting.axis):
            if user in among:
                pinned[user]["inputs"] |= filled_texts(graph[user], field_values(cell))
    for sweep in dict.fromkeys(it.sweep for it in cell):
        _bypass(pinned, sweep)
    return pinned


def _bypass(graph: Graph, sweep: str) -> None:
    """Wire the model that passes through a Sweep straight to its users."""
    model, wire = graph[sweep]["inputs"].get("state_dict"), [sweep, len(AXES)]
    for node in graph.values():
        kept = {name: it for name, it in node["inputs"].items() if model or it != wire}
        node["inputs"] = {name: model if it == wire else it for name, it in kept.items()}


def narrowed_graph(graph: Graph, cell: Cell) -> Graph:
    """The graph with its Sweep kept, but with one value on each axis."""
    narrowed = _copy(graph)
    for setting in cell:
        narrowed[setting.sweep]["inputs"][setting.axis] = setting.value.alone
    return narrowed


def without_idle_axes(graph: Graph, node_id: str) -> Graph:
    """Blank the axes that do not lead to the node: they may hold anything, such as a sampler's prompts."""
    before = _copy({it: graph[it] for it in ancestry(graph, [node_id])})
    for sweep in (it for it in before if before[it]["class_type"] == SWEEP):
        for axis, nothing in zip(AXES, ("0", ""), strict=True):  # `x` may not be empty
            if not any(users(before, sweep, axis)) and not any(field_users(before, sweep, axis)):
                before[sweep]["inputs"][axis] = nothing
    return before


def _kind(node_type: str, name: str, widgets: Widgets) -> Any:
    if node_type in widgets:
        return "*" if isinstance(widgets[node_type].get(name), int | float) else "STRING"
    return host.current().input_of(node_type, name)[0]


def _copy(graph: Graph) -> Graph:
    return {node_id: node | {"inputs": dict(node["inputs"])} for node_id, node in graph.items()}
