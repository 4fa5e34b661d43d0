"""The last outputs of nodes that only ComfyUI can run, so that the editor can preview the nodes after them."""

import json
import threading
from typing import Any

from .links import Graph, ancestry

_MOST = 16


class LastRuns:
    """A cache keyed by a node's inputs and all that leads to them, so that an edit makes it miss."""

    def __init__(self) -> None:
        self._outputs: dict[str, tuple[Any, ...]] = {}
        self._lock = threading.Lock()

    def remember(self, graph: Graph, node_id: str, outputs: tuple[Any, ...]) -> None:
        with self._lock:
            self._outputs[_signature(graph, node_id)] = outputs
            if len(self._outputs) > _MOST:
                del self._outputs[next(iter(self._outputs))]

    def recall(self, graph: Graph, node_id: str) -> tuple[Any, ...] | None:
        return self._outputs.get(_signature(graph, node_id))


def _signature(graph: Graph, node_id: str) -> str:
    def plain(value: Any) -> Any:  # ComfyUI turns the editor's 1 into 1.0 where an input is a float
        return int(value) if isinstance(value, float) and value.is_integer() else value

    nodes = {
        name: (graph[name]["class_type"], {field: plain(it) for field, it in graph[name]["inputs"].items()})
        for name in ancestry(graph, [node_id])
    }
    return json.dumps([node_id, nodes], sort_keys=True, default=repr)
