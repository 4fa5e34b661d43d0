"""A cleaned graph in the editor's format. It is drawn anew: the user's canvas lends its layout, and never a value."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from itertools import count
from typing import Any

from ...core.basics.json_text import Json
from ..links import Graph, is_link, parents
from .cleaning import Cleaner, blank
from .places import NodeInput, title_of
from .secrets import is_secret

Widgets = Mapping[str, Mapping[str, Any]]  # for each of our nodes, the defaults of its widgets in their order

_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, OverflowError)
_SEED_CONTROLS = ("fixed", "increment", "decrement", "randomize")
_OF_THE_PACK = ("cnr_id", "aux_id", "ver")  # by these, ComfyUI finds a pack that is missing
_SIZE, _GAP = (380, 400), 80


def redrawn(graph: Graph, canvas: Any, widgets: Widgets, cleaner: Cleaner) -> Json | None:
    """The graph in the editor's format, or None if the canvas is of no help. ComfyUI then lays it out itself."""
    try:
        return _redrawn(graph, canvas, widgets, cleaner)
    except _MALFORMED:
        return None


def labelled_secrets(graph: Graph, canvas: Any) -> Iterator[NodeInput]:
    """Inputs that only the editor shows under a secret's name: renamed ones, and those of subgraphs."""
    try:
        drawn = _Canvas(canvas)
        for node_id in graph:
            scope, node = drawn.find(node_id)
            inputs = scope.get("inputs") or ()
            named = [it for it in inputs if is_secret(it["name"]) or is_secret(it.get("label") or "")]
            links = {link for it in named for link in it.get("linkIds") or ()}
            for socket in node.get("inputs") or ():
                if socket.get("link") in links or is_secret(socket.get("label") or ""):
                    yield node_id, str(socket["name"])
    except _MALFORMED:
        return


class _Canvas:
    def __init__(self, canvas: Json) -> None:
        subgraphs = (canvas.get("definitions") or {}).get("subgraphs") or ()
        self._scopes = {None: canvas} | {it["id"]: it for it in subgraphs}
        self._nodes = {name: {str(it["id"]): it for it in scope["nodes"]} for name, scope in self._scopes.items()}

    def find(self, node_id: str) -> tuple[Json, Json]:
        """The graph or subgraph that a node is in, and the node. `4:2` is node 2 within node 4."""
        *outer, last = node_id.split(":")
        scope = None
        for step in outer:
            if (scope := self._nodes[scope].get(step, {}).get("type", "")) not in self._nodes:
                return {}, {}
        return self._scopes[scope], self._nodes[scope].get(last, {})


def _redrawn(graph: Graph, canvas: Json, widgets: Widgets, cleaner: Cleaner) -> Json:
    plain = {it: int(it) for it in graph if re.fullmatch(r"[1-9][0-9]{0,8}", it)}
    spare = count(max(plain.values(), default=0) + 1)
    numbers = {it: plain.get(it) or next(spare) for it in graph}
    drawn = _Canvas(canvas)
    nodes, is_placed = {}, True
    for order, node_id in enumerate(TopologicalSorter({it: parents(graph[it]) for it in graph}).static_order()):
        scope, old = drawn.find(node_id)
        if not old:  # the canvas may be one that was drawn here
            scope, old = drawn.find(str(numbers[node_id]))
        kind = graph[node_id]["class_type"]
        old = old if old.get("type") == kind else {}
        if not old and kind not in widgets:
            raise LookupError(kind)
        is_placed &= scope is canvas and "pos" in old
        values = _values(graph[node_id]["inputs"], old, widgets.get(kind))
        nodes[node_id] = {"id": numbers[node_id], "type": kind, "order": order, "mode": 0, "widgets_values": values}
        nodes[node_id] |= cleaner.cleaned(_appearance(old))
        if title := old.get("title") and title_of(graph[node_id]):
            nodes[node_id]["title"] = title
    links = _wire(graph, nodes, widgets)
    if not is_placed:
        _arrange(graph, nodes)
    renderer = (canvas.get("extra") or {}).get("workflowRendererVersion")  # it tells the scale of the positions
    return {
        "last_node_id": max(numbers.values()),
        "last_link_id": len(links),
        "nodes": list(nodes.values()),
        "links": links,
        "groups": [],
        "extra": {"workflowRendererVersion": renderer} if renderer in ("LG", "Vue", "Vue-corrected") else {},
        "version": 0.4,
    }


def _appearance(old: Json) -> Json:
    def socket(it: Json) -> Json:
        kind = it.get("type", "*")
        return {"name": str(it["name"]), "type": kind if isinstance(kind, str) else "COMBO"}

    def widget(it: Json) -> Json:
        return {"widget": {"name": str(it["name"])}} if "widget" in it else {}

    properties = old.get("properties") or {}
    return {
        "pos": _pair(old.get("pos", (0, 0))),
        "size": _pair(old.get("size", _SIZE)),
        "flags": {"collapsed": True} if (old.get("flags") or {}).get("collapsed") else {},
        "inputs": [socket(it) | widget(it) | {"link": None} for it in old.get("inputs") or ()],
        "outputs": [socket(it) | {"links": []} for it in old.get("outputs") or ()],
        "properties": {name: it for name in _OF_THE_PACK if isinstance(it := properties.get(name), str)},
        **{name: old[name] for name in ("color", "bgcolor") if re.fullmatch(r"#\w{3,8}", str(old.get(name)))},
    }


def _pair(value: Any) -> list[float]:
    """A position or a size as two floats. Older editors write `{"0": x, "1": y}`."""
    pair = [float(it) for it in (value.values() if isinstance(value, dict) else value)][:2]
    if len(pair) < 2 or not all(map(math.isfinite, pair)):
        raise ValueError(pair)
    return pair


def _values(inputs: Json, old: Json, defaults: Mapping[str, Any] | None) -> list[Any] | Json:
    """A node's `widgets_values`. A widget with a wire in it keeps its position, and is emptied."""
    given = {name: value for name, value in inputs.items() if not is_link(value)}
    if defaults is not None:
        return [given.get(name, "" if default is None else default) for name, default in defaults.items()]
    shown = old.get("widgets_values") or []
    if isinstance(shown, dict):
        return {name: given[name] for name in shown if name in given}
    names = _widget_names(inputs, old, shown)
    return [
        given[name] if name in given else "fixed" if was in _SEED_CONTROLS else blank(was)
        for name, was in zip(names, [*shown, *[None] * len(names)], strict=False)
    ]


def _widget_names(inputs: Json, old: Json, shown: list[Any]) -> list[str]:
    """The widget names of another pack's node. A prompt has them in order, but not the control after a seed."""
    if isinstance(named := old.get("widgets_values_named"), dict):
        return list(named)
    is_widget = {it["name"]: "widget" in it for it in old.get("inputs") or ()}
    names = [name for name, value in inputs.items() if is_widget.get(name, not is_link(value))]
    for position, value in enumerate(shown):
        if value in _SEED_CONTROLS and len(names) < len(shown) and isinstance(shown[position - 1], int | float):
            names.insert(position, "")
    return names


def _wire(graph: Graph, nodes: dict[str, Json], widgets: Widgets) -> list[list[Any]]:
    links: list[list[Any]] = []
    for node_id, node in nodes.items():
        for name, value in graph[node_id]["inputs"].items():
            if not is_link(value):
                continue
            sockets, source, number = node["inputs"], nodes[value[0]], len(links) + 1
            if name not in (it["name"] for it in sockets):
                widget = {"widget": {"name": name}} if name in widgets.get(node["type"], ()) else {}
                sockets.append({"name": name, "type": "*", **widget})
            outputs = source["outputs"]
            outputs += [{"name": "", "type": "*", "links": []} for _ in range(len(outputs), min(value[1] + 1, 100))]
            slot = [it["name"] for it in sockets].index(name)
            sockets[slot]["link"] = number
            outputs[value[1]]["links"].append(number)
            links.append([number, source["id"], value[1], node["id"], slot, outputs[value[1]]["type"]])
    return links


def _arrange(graph: Graph, nodes: dict[str, Json]) -> None:
    """Lay the nodes out in columns, each just before its first user. Those from subgraphs have no position."""
    steps_to_save = dict.fromkeys(nodes, 0)
    for node_id in reversed(nodes):
        for parent in parents(graph[node_id]):
            steps_to_save[parent] = max(steps_to_save[parent], steps_to_save[node_id] + 1)
    columns = defaultdict(list)
    for node_id in graph:
        columns[steps_to_save[node_id]].append(nodes[node_id])
    x = 0
    for _, column in sorted(columns.items(), reverse=True):
        y = 0
        for node in column:
            node["pos"] = [x, y]
            y += node["size"][1] + _GAP
        x += max(node["size"][0] for node in column) + _GAP
