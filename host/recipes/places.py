"""Which inputs of a graph hold a secret, by their names and by the wires that carry it."""

import re
from collections.abc import Callable, Iterable
from graphlib import TopologicalSorter
from typing import Any

from ..links import SWEEP, Graph, is_link, parents
from .secrets import is_secret

NodeInput = tuple[str, str]  # a node's id and one of its inputs

_CARRIER = re.compile(r"(?:value|text|str|string|input|any|on_true|on_false)(?:_?\w?\d?)", re.IGNORECASE)
_LONGEST_PIECE = 2000  # text that is joined to itself again and again would fill the memory


def secret_places(graph: Graph, labelled: Iterable[NodeInput] = ()) -> set[NodeInput]:
    """The inputs that are named as secrets, and those from which a wire carries the value there.

    A title or a label is only a hint, since a mix may be called "Secret Sauce". It hides text that is none of ours.
    """
    named = [(node_id, name) for node_id, it in graph.items() for name in it["inputs"] if is_secret(name)]
    titled = [place for node_id in graph if is_secret(title_of(graph[node_id])) for place in _carriers(graph, node_id)]
    ours, hinted = feeding(graph, our_inputs(graph)), feeding(graph, [*labelled, *titled])
    places = feeding(graph, named)
    return (places - ours) | _texts(graph, places | (hinted - ours))


def pieces_of_secrets(graph: Graph, cleaned: Callable[[str], str]) -> set[NodeInput]:
    """The inputs whose texts look harmless apart, but that a node joins into a secret or a path."""
    joined: dict[str, str] = {}
    found = []

    def piece(value: Any) -> str:
        if is_link(value) and graph.get(value[0], {}).get("class_type") == SWEEP:
            value = graph[value[0]]["inputs"].get("y" if value[1] else "x")
        text = (joined.get(value[0]) or "unknown") if is_link(value) else str(value)
        return text[-_LONGEST_PIECE:]

    for node_id in TopologicalSorter({it: parents(graph[it]) for it in graph}).static_order():
        inputs = graph.get(node_id, {}).get("inputs", {})
        carriers = [it for it in _carriers(graph, node_id) if it[1] != "delimiter"] if inputs else []
        pieces, glue = [piece(inputs[name]) for _, name in carriers], piece(inputs.get("delimiter", ""))
        joined[node_id] = glue.join(pieces)
        if len(pieces) > 1 and cleaned(joined[node_id]) not in (joined[node_id], glue.join(map(cleaned, pieces))):
            found += carriers
    return _texts(graph, feeding(graph, found))


def our_inputs(graph: Graph) -> list[NodeInput]:
    """The inputs of Weightloom's nodes, except Sweep's: its values belong to the inputs that they are wired to."""
    kinds = {node_id: node["class_type"] for node_id, node in graph.items() if node["class_type"] != SWEEP}
    return [(it, name) for it in kinds if kinds[it].startswith("Weightloom") for name in graph[it]["inputs"]]


def feeding(graph: Graph, inputs: Iterable[NodeInput]) -> set[NodeInput]:
    """The given inputs, and all those whose values a wire carries into them."""
    pending = list(inputs)
    places: set[NodeInput] = set()
    while pending:
        if (place := pending.pop()) not in places:
            places.add(place)
            if is_link(link := graph[place[0]]["inputs"].get(place[1])) and link[0] in graph:
                is_sweep = graph[link[0]]["class_type"] == SWEEP
                pending += [(link[0], it) for it in "xy"[link[1] :][:1]] if is_sweep else _carriers(graph, link[0])
    return places


def title_of(node: dict[str, Any]) -> str:
    meta = node.get("_meta")
    return title if isinstance(meta, dict) and isinstance(title := meta.get("title"), str) else ""


def _texts(graph: Graph, places: set[NodeInput]) -> set[NodeInput]:
    return {(node_id, name) for node_id, name in places if isinstance(graph[node_id]["inputs"].get(name), str)}


def _carriers(graph: Graph, node_id: str) -> list[NodeInput]:
    """The inputs that a primitive, a switch or a node that works on texts passes on."""
    is_for_text = graph[node_id]["class_type"].startswith(("String", "Regex"))
    return [(node_id, name) for name in graph[node_id]["inputs"] if is_for_text or _CARRIER.fullmatch(name)]
