"""A workflow that makes one result of a sweep, and no other."""

from copy import deepcopy
from typing import Any

from ..links import Graph
from .grid import AXES, Cell, users


def pinned_graph(graph: Graph, cell: Cell) -> Graph:
    """The values stand where the Sweep was wired."""
    pinned = {node_id: node | {"inputs": dict(node["inputs"])} for node_id, node in graph.items()}
    for setting in cell:
        for user, name in users(graph, setting.sweep, setting.axis):
            pinned[user]["inputs"][name] = setting.value.typed
        pinned.pop(setting.sweep, None)
    return pinned


def pinned_drawing(drawing: Any, cell: Cell) -> Any:
    """The Sweep stays, with one value an axis. None where that cannot be done: ComfyUI then draws the graph itself."""
    drawing = deepcopy(drawing)
    try:
        for setting in cell:
            (node,) = (it for it in drawing["nodes"] if str(it["id"]) == setting.sweep)  # not in a subgraph
            if any(socket.get("link") is not None for socket in node.get("inputs") or ()):
                return None
            node["widgets_values"][AXES.index(setting.axis)] = setting.value.alone
            node.get("widgets_values_named", {})[setting.axis] = setting.value.alone
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return drawing
