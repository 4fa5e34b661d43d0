"""What the editor shows of a node before any run. Only headers are read."""

from typing import Any

from .. import host
from ..core import Report
from ..host.links import AWAITED, Graph, ancestry, is_link
from ..nodes import NODE_CLASS_MAPPINGS
from .api_format import NodeError, run_order, runs_here, title
from .running import run_nodes


class NotRunYet(Exception):
    """The node depends on one that only a real run can give. The message names that one."""


def preview(graph: Graph, node_id: str) -> tuple[Report, tuple[Any, ...]]:
    known = {}
    for name in ancestry(graph, [node_id]):
        if name != node_id and _needs_comfy(graph, name) and (outputs := host.session().last_runs.recall(graph, name)):
            known[name] = outputs
    graph = {
        name: node | {"inputs": {} if name in known else dict(node["inputs"]), AWAITED: {}}
        for name, node in graph.items()
    }

    def unknown(start: str) -> list[str]:
        return [it for it in ancestry(graph, [start]) if it not in known and not runs_here(graph[it]["class_type"])]

    for name in ancestry(graph, [node_id]):
        inputs = graph[name]["inputs"]
        for extra in ("profile", "thumbnail"):  # shapes are known without them
            if is_link(inputs.get(extra)) and unknown(inputs[extra][0]):
                graph[name][AWAITED][extra] = inputs.pop(extra)
    if waiting := [it for it in unknown(node_id) if it != node_id]:
        nearest = (it for it in waiting if _needs_comfy(graph, it))
        raise NotRunYet(title(graph, next(nearest, waiting[-1])))
    order = run_order(graph, [node_id], known)
    try:
        *_, (_, (report,), outputs) = run_nodes(graph, order, "plan", last_method="preview", known=known)
    except NodeError as error:
        if "`profile`" in error.cause and (wire := graph[error.node_id][AWAITED].get("profile")):
            raise NotRunYet(title(graph, wire[0])) from None
        raise
    return report, tuple(it[0] for it in outputs)


def _needs_comfy(graph: Graph, node_id: str) -> bool:
    return getattr(NODE_CLASS_MAPPINGS.get(graph[node_id]["class_type"]), "NEEDS_COMFY", False)
