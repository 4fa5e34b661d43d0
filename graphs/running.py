from collections.abc import Iterator, Mapping
from typing import Any

from ..core import Report, WeightloomError
from ..host.links import Graph, is_link
from ..nodes import NODE_CLASS_MAPPINGS
from .api_format import PRIMITIVES, NodeError


def run_nodes(
    graph: Graph,
    order: list[str],
    method: str = "run",
    workflow: Any = None,
    last_method: str | None = None,
    known: Mapping[str, tuple[Any, ...]] | None = None,
) -> Iterator[tuple[str, Report, tuple[Any, ...]]]:
    """Each node's id, report and outputs. `method` is `run`, or `plan` to move no data."""
    results = dict(known or {})
    extra_pnginfo = {"workflow": workflow} if workflow else None
    for node_id in (it for it in order if it not in results):
        kind, given = graph[node_id]["class_type"], graph[node_id]["inputs"]
        inputs = {name: results[it[0]][it[1]] if is_link(it) else it for name, it in given.items()}
        if kind in PRIMITIVES:
            results[node_id] = (inputs.get("value"),)
            continue
        node = NODE_CLASS_MAPPINGS[kind]().placed(node_id, graph, extra_pnginfo)
        try:
            report, results[node_id] = node.call(
                last_method if last_method and node_id == order[-1] else method, inputs
            )
        except WeightloomError as error:
            raise NodeError(graph, node_id, error) from None
        yield node_id, report, results[node_id]
