"""ComfyUI's API format: `{id: {class_type, inputs}}`, where a link is `[id, slot]`."""

from collections.abc import Container, Iterable
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import Any

from ..core import WeightloomError
from ..core.basics import limits
from ..core.basics.wording import some, suggestion
from ..host.links import PRIMITIVES, Graph, ancestry, is_link, parents
from ..host.recipes.cleaning import require_nothing_withheld
from ..nodes import NODE_CLASS_MAPPINGS

GET = "GetNode"  # of KJNodes. It stays in a graph only if it stands for no one Set


class NodeError(WeightloomError):
    """An error that one node is to blame for."""

    def __init__(self, graph: Graph, node_id: str, cause: WeightloomError) -> None:
        super().__init__(f"{title(graph, node_id)}: {cause}")
        self.node_id, self.cause = node_id, str(cause)


def checked(graph: Any, where: object) -> Graph:
    if not isinstance(graph, dict):
        raise WeightloomError(f"{where} is no workflow. Export it from ComfyUI.")
    limits.enforce(len(graph), limits.GRAPH_NODES, "nodes", where)
    for node_id, node in graph.items():
        if not isinstance(node, dict) or not isinstance(node.get("class_type"), str):
            raise WeightloomError(f"{where} is no workflow: `{node_id}` has no `class_type`. Export it from ComfyUI.")
        if not isinstance(node.setdefault("inputs", {}), dict):
            raise WeightloomError(f"{where}: the `inputs` of node {node_id} are not an object. Export it again.")
    return graph


def title(graph: Graph, node_id: str) -> str:
    kind = graph[node_id]["class_type"]
    return f"{NODE_CLASS_MAPPINGS[kind].TITLE if kind in NODE_CLASS_MAPPINGS else kind} #{node_id}"


def output_nodes(graph: Graph) -> list[str]:
    return [it for it in graph if getattr(NODE_CLASS_MAPPINGS.get(graph[it]["class_type"]), "OUTPUT_NODE", False)]


def run_order(graph: Graph, targets: Iterable[str], known: Container[str] = ()) -> list[str]:
    """The nodes that lead to the targets, validated and sorted. Output nodes come last, after every plan is made.

    The outputs of the `known` nodes are at hand, so they need not be able to run here.
    """
    needed = ancestry(graph, targets)
    for node_id in needed:
        if lost := [parent for parent in parents(graph[node_id]) if parent not in graph]:
            raise WeightloomError(f"{title(graph, node_id)} is linked to node {lost[0]}, which is not there.")
        kind = graph[node_id]["class_type"]
        if kind == GET:
            inputs = graph[node_id]["inputs"]
            found = "several Set nodes have" if inputs.get("sets") else "no Set node has"
            raise WeightloomError(
                f"Get #{node_id} asks for `{str(inputs.get('name'))[:80]}`, and {found} that name in its graph or in "
                "those around it. Give exactly one Set that name, or use a wire."
            )
        if kind.startswith("Weightloom") and kind not in NODE_CLASS_MAPPINGS:
            raise WeightloomError(
                f"This version has no {title(graph, node_id)}. Update Weightloom, or correct the name."
                + suggestion(kind, NODE_CLASS_MAPPINGS)
            )
    if foreign := [title(graph, it) for it in needed if it not in known and not runs_here(graph[it]["class_type"])]:
        raise WeightloomError(f"The workflow needs {some(foreign, 8)}, which only ComfyUI can run. Run it there.")
    require_nothing_withheld(graph, needed)
    sorter = TopologicalSorter({node_id: parents(graph[node_id]) for node_id in needed})
    try:
        sorter.prepare()
    except CycleError as error:
        raise WeightloomError(f"The nodes {some(error.args[1], 8)} form a loop. Remove one of its links.") from None

    outputs = set(output_nodes(graph))
    position = {node_id: index for index, node_id in enumerate(graph)}
    order: list[str] = []
    waiting: list[tuple[bool, int, str]] = []
    while sorter.is_active():
        for node_id in sorter.get_ready():
            heappush(waiting, (node_id in outputs, position[node_id], node_id))
        order.append(heappop(waiting)[-1])
        sorter.done(order[-1])
    for node_id in order:
        if graph[node_id]["class_type"] in PRIMITIVES:
            _validate_primitive(graph, node_id)
        else:
            _validate(graph, node_id)
    return order


def runs_here(kind: str) -> bool:
    return kind in PRIMITIVES or (kind in NODE_CLASS_MAPPINGS and not NODE_CLASS_MAPPINGS[kind].NEEDS_COMFY)


def _validate_primitive(graph: Graph, node_id: str) -> None:
    """A primitive may pass on another's value or a node's text, but no model."""
    for name, value in graph[node_id]["inputs"].items():
        if is_link(value):
            source = NODE_CLASS_MAPPINGS.get(graph[value[0]]["class_type"])
            offered = source.RETURN_TYPES if source else ("STRING",)
            if not 0 <= value[1] < len(offered) or offered[value[1]] not in ("STRING", "*"):
                raise _misfit(graph, node_id, name)


def _misfit(graph: Graph, node_id: str, name: str) -> WeightloomError:
    source, slot = graph[node_id]["inputs"][name]
    return WeightloomError(
        f"{title(graph, node_id)}: output {slot} of {title(graph, source)} does not fit `{name}`. Remove that link."
    )


def _validate(graph: Graph, node_id: str) -> None:
    node, where = NODE_CLASS_MAPPINGS[graph[node_id]["class_type"]], title(graph, node_id)
    literals = {}
    for name, value in graph[node_id]["inputs"].items():
        if name not in node.INPUTS:
            raise WeightloomError(f"{where} has no input `{name}`.{suggestion(name, node.INPUTS)}")
        spec = node.INPUTS[name]
        if is_link(value):
            source = NODE_CLASS_MAPPINGS.get(graph[value[0]]["class_type"])
            wanted = spec.type.split(",") if isinstance(spec.type, str) else ["STRING"]
            from_primitive = wanted[:1] if spec.is_widget else []
            offered = source.RETURN_TYPES if source else from_primitive
            if not 0 <= value[1] < len(offered) or offered[value[1]] not in (*wanted, "*"):
                raise _misfit(graph, node_id, name)
        elif spec.is_widget:
            literals[name] = value
        else:
            raise WeightloomError(f'{where}: `{name}` must be a link, such as ["1", 0].')
    try:
        node.check({name: node.INPUTS[name].accepted(name, value) for name, value in literals.items()})
    except WeightloomError as error:
        raise NodeError(graph, node_id, error) from None
