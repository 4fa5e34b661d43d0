"""Runs a graph in ComfyUI's API format: `{id: {class_type, inputs}}`, where a link is `[id, slot]`."""

from collections.abc import Iterable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from ..core import WeightloomError
from ..core.wording import printable, some, suggestion
from ..nodes import NODE_CLASS_MAPPINGS

Graph = dict[str, dict[str, Any]]


def run_graph(graph: Graph, extra_pnginfo: dict[str, Any] | None = None) -> dict[str, tuple[Any, ...]]:
    """Run what leads to our output nodes, printing each node's report. Returns every node's outputs."""
    order = _order(graph)
    if left_out := [title(graph, node_id) for node_id in graph if node_id not in order]:
        print(printable(f"Left out, as they lead to no Save, Inspect or Compare: {some(left_out, 12)}\n"))
    for node_id in order:
        _validate(graph, node_id)
    results: dict[str, tuple[Any, ...]] = {}
    for node_id in order:
        node = graph[node_id]
        inputs = {name: results[it[0]][it[1]] if is_link(it) else it for name, it in node["inputs"].items()}
        try:
            outcome = NODE_CLASS_MAPPINGS[node["class_type"]]().execute(node_id, graph, extra_pnginfo, **inputs)
        except WeightloomError as error:
            raise WeightloomError(f"{title(graph, node_id)}: {error}") from None
        results[node_id] = outcome["result"]
        lines = outcome["ui"]["text"][0].splitlines()
        print(printable(title(graph, node_id)), *(f"  {line}".rstrip() for line in lines), sep="\n", flush=True)
    return results


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int


def title(graph: Graph, node_id: str) -> str:
    kind = graph[node_id]["class_type"]
    return f"{NODE_CLASS_MAPPINGS[kind].TITLE if kind in NODE_CLASS_MAPPINGS else kind} #{node_id}"


def _order(graph: Graph) -> list[str]:
    """Inputs first, and output nodes as late as they can be: every plan is checked before a byte is written."""
    outputs = [it for it in graph if getattr(NODE_CLASS_MAPPINGS.get(graph[it]["class_type"]), "OUTPUT_NODE", False)]
    if not outputs:
        raise WeightloomError("The workflow has no Weightloom Save, Inspect or Compare node. Add one.")
    sorter = TopologicalSorter(dict(_ancestry(graph, outputs)))
    try:
        sorter.prepare()
    except CycleError as error:
        raise WeightloomError(f"The nodes {some(error.args[1], 8)} form a loop. Remove one of its links.") from None
    order: list[str] = []
    waiting: list[str] = []
    position = {node_id: index for index, node_id in enumerate(graph)}
    while sorter.is_active():
        waiting += sorter.get_ready()
        waiting.sort(key=lambda node_id: (node_id in outputs, position[node_id]))
        order.append(waiting.pop(0))
        sorter.done(order[-1])
    return order


def _ancestry(graph: Graph, start: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    pending = list(start)
    seen = set(pending)
    foreign = []
    while pending:
        node_id = pending.pop()
        node = NODE_CLASS_MAPPINGS.get(graph[node_id]["class_type"])
        if node is None or node.NEEDS_COMFY:
            foreign.append(title(graph, node_id))
        parents = [value[0] for value in graph[node_id]["inputs"].values() if is_link(value)]
        for parent in parents:
            if parent not in graph:
                raise WeightloomError(f"{title(graph, node_id)} is linked to node {parent}, which is not there.")
            if parent not in seen:
                seen.add(parent)
                pending.append(parent)
        yield node_id, parents
    if foreign:
        raise WeightloomError(f"The workflow needs {some(foreign, 8)}, which only ComfyUI can run. Run it there.")


def _validate(graph: Graph, node_id: str) -> None:
    node, where = NODE_CLASS_MAPPINGS[graph[node_id]["class_type"]], title(graph, node_id)
    literals = {}
    for name, value in graph[node_id]["inputs"].items():
        if name not in node.INPUTS:
            raise WeightloomError(f"{where} has no input `{name}`.{suggestion(name, node.INPUTS)}")
        spec = node.INPUTS[name]
        wanted = spec.type.split(",") if isinstance(spec.type, str) else ["STRING"]
        if is_link(value):
            types = NODE_CLASS_MAPPINGS[graph[value[0]]["class_type"]].RETURN_TYPES
            if not 0 <= value[1] < len(types) or types[value[1]] not in wanted:
                raise WeightloomError(f"{where}: output {value[1]} of {title(graph, value[0])} does not fit `{name}`.")
        elif spec.is_widget:
            literals[name] = value
        else:
            raise WeightloomError(f'{where}: `{name}` must be a link, such as ["1", 0].')
    try:
        node.check({name: node.INPUTS[name].accepted(name, value) for name, value in literals.items()})
    except WeightloomError as error:
        raise WeightloomError(f"{where}: {error}") from None
