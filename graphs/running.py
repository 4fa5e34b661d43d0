from collections.abc import Iterator, Mapping
from typing import Any

from ..core import Report, WeightloomError
from ..host.links import PRIMITIVES, Graph, is_link
from ..host.targets import so_far
from ..nodes import NODE_CLASS_MAPPINGS
from .api_format import NodeError

Outputs = tuple[list[Any], ...]  # as in ComfyUI, every output is a list, and most have one item


def run_nodes(
    graph: Graph,
    order: list[str],
    method: str = "run",
    workflow: Any = None,
    last_method: str | None = None,
    known: Mapping[str, tuple[Any, ...]] | None = None,
) -> Iterator[tuple[str, list[Report], Outputs]]:
    """Each node's id, reports and outputs. `method` is `run`, or `plan` to move no data.

    With a `last_method`, only the first result of a sweep is followed.
    """
    graph = dict(graph)  # as in ComfyUI, each run has a prompt of its own
    results: dict[str, Outputs] = {name: tuple([it] for it in outputs) for name, outputs in (known or {}).items()}
    extra_pnginfo = {"workflow": workflow} if workflow else None
    most = 1 if last_method else None
    for node_id in (it for it in order if it not in results):
        kind, given = graph[node_id]["class_type"], graph[node_id]["inputs"]
        lists = {name: results[it[0]][it[1]][:most] if is_link(it) else [it] for name, it in given.items()}
        if kind in PRIMITIVES:
            results[node_id] = (lists.get("value", [None]),)
            continue
        node = NODE_CLASS_MAPPINGS[kind]().placed(node_id, graph, extra_pnginfo)
        its_method = last_method if last_method and node_id == order[-1] else method
        try:
            reports, results[node_id] = node.call_for_lists(its_method, lists)
        except WeightloomError as error:
            raise NodeError(graph, node_id, error) from None
        except KeyboardInterrupt:
            raise KeyboardInterrupt(so_far(graph)) from None
        yield node_id, reports, results[node_id]
