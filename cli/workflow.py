"""Reading a workflow from a file, and changing its inputs."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core import WeightloomError, limits
from ..core.formats.json_text import parse_object
from ..core.source_file import SourceFile
from ..core.wording import some
from .graph import Graph, title


def read_workflow(path: Path) -> Graph:
    file = SourceFile.at(path)
    limits.enforce(file.size, limits.JSON_BYTES, "bytes of JSON", path)
    document = parse_object(file.read(), path)
    return checked(document["prompt"] if isinstance(document.get("prompt"), dict) else document, path)


def checked(graph: dict[str, Any], where: object) -> Graph:
    limits.enforce(len(graph), limits.GRAPH_NODES, "nodes", where)
    for node_id, node in graph.items():
        if not isinstance(node, dict) or not isinstance(node.get("class_type"), str):
            raise WeightloomError(f"{where} is no workflow: `{node_id}` has no `class_type`. Export it from ComfyUI.")
        if not isinstance(node.setdefault("inputs", {}), dict):
            raise WeightloomError(f"{where}: the `inputs` of node {node_id} are not an object. Export it again.")
    return graph


def apply_settings(graph: Graph, settings: Iterable[str]) -> None:
    """`NODE.INPUT=VALUE`, where NODE is an id, or a title or type that only one node has."""
    for setting in settings:
        target, equals, value = setting.partition("=")
        name, _, field = target.rpartition(".")
        if not (equals and name and field):
            raise WeightloomError(f"--set {setting} is not of the form NODE.INPUT=VALUE.")
        found = [name] if name in graph else [node_id for node_id, node in graph.items() if name in _names(node)]
        if len(found) != 1:
            choices = some([title(graph, node_id) for node_id in found or graph], 20)
            raise WeightloomError(f"--set {setting} fits {len(found)} nodes. Use the number of one of: {choices}.")
        graph[found[0]]["inputs"][field] = value


def _names(node: dict[str, Any]) -> list[Any]:
    meta = node.get("_meta")
    return [
        node["class_type"],
        node["class_type"].removeprefix("Weightloom"),
        isinstance(meta, dict) and meta.get("title"),
    ]
