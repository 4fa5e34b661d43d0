"""`{x}` and `{y}` in rules and selectors, which stand for the values of a Sweep before the node."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...core import WeightloomError
from ..links import Graph, ancestry

_FIELD = re.compile(r"\{([xy])\}")
_INPUTS = ("rules", "keys", "keep", "more_loras")


def has_fields(text: str) -> bool:
    return bool(_FIELD.search(text))


def texts_with_fields(node: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: node["inputs"].get(name) for name in _INPUTS if node["class_type"].startswith("Weightloom")}
    return {name: text for name, text in texts.items() if isinstance(text, str) and has_fields(text)}


def field_users(graph: Graph, sweep: str, axis: str) -> Iterator[str]:
    """The nodes after the Sweep that have this axis in a text."""
    for node_id, node in graph.items():
        if any(f"{{{axis}}}" in it for it in texts_with_fields(node).values()) and sweep in ancestry(graph, [node_id]):
            yield node_id


def filled_texts(node: Mapping[str, Any], values: Mapping[str, str]) -> dict[str, str]:
    texts = texts_with_fields(node)
    for name, text in texts.items():
        if empty := [axis for axis in _FIELD.findall(text) if axis not in values]:
            raise WeightloomError(
                f"`{name}` has {{{empty[0]}}}, but no Sweep with values in `{empty[0]}` leads to this node. Wire the "
                "model into such a Sweep's `state_dict`, and from there into this node."
            )
    return {name: _FIELD.sub(lambda it: values[it[1]], text) for name, text in texts.items()}
