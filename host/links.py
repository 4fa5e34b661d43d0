"""Following the links of a graph in ComfyUI's API format."""

from collections.abc import Iterable
from typing import Any

Graph = dict[str, dict[str, Any]]
Link = list[Any]  # a node's id and the number of one of its outputs
SWEEP = "WeightloomSweep"
AWAITED = "awaited"  # in a preview, a node's wires that only a run can fill, by their inputs
# ComfyUI's nodes that pass on their `value`, with its type.
PRIMITIVES = {
    "PrimitiveInt": "INT",
    "PrimitiveFloat": "FLOAT",
    "PrimitiveBoolean": "BOOLEAN",
    "PrimitiveString": "STRING",
    "PrimitiveStringMultiline": "STRING",
}


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int


def label_of(graph: Graph, node_id: str) -> str:
    return f"{graph[node_id]['class_type'].removeprefix('Weightloom')} #{node_id}"


def parents(node: dict[str, Any]) -> list[str]:
    return [value[0] for value in node["inputs"].values() if is_link(value)]


def ancestry(graph: Graph, start: Iterable[str]) -> list[str]:
    """The nodes named and all that lead to them, in the graph's order."""
    pending = [node_id for node_id in start if node_id in graph]
    seen = set(pending)
    while pending:
        for parent in parents(graph[pending.pop()]):
            if parent in graph and parent not in seen:
                seen.add(parent)
                pending.append(parent)
    return [node_id for node_id in graph if node_id in seen]
