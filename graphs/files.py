"""Reading a workflow from a JSON file or from a saved model, and changing its inputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core import WeightloomError, load
from ..core.basics import limits
from ..core.basics.json_text import parse_object
from ..core.basics.source_file import SourceFile
from ..core.basics.wording import some
from ..core.files.listing import is_weights
from ..host.links import Graph
from ..host.recipes.recipe import read_recipe
from .api_format import checked, title
from .ui_format import to_api_format

_THUMBNAIL = "modelspec.thumbnail"


@dataclass(frozen=True)
class Workflow:
    graph: Graph
    drawing: dict[str, Any] | None = None  # the same in the editor's format
    recipe: dict[str, Any] | None = None


def read_workflow(path: Path) -> Workflow:
    if is_weights(path.name) or path.is_dir():
        return _embedded(path)
    file = SourceFile.at(path)
    limits.enforce(file.size, limits.JSON_BYTES, "bytes of JSON", path)
    document = parse_object(file.read(), path)
    if isinstance(document.get("nodes"), list):
        return Workflow(checked(to_api_format(document, path), path), document)
    return Workflow(checked(document["prompt"] if isinstance(document.get("prompt"), dict) else document, path))


def _embedded(path: Path) -> Workflow:
    metadata = load(path).metadata
    recipe = read_recipe(metadata, path)
    if recipe is None:
        raise WeightloomError(f"{path} carries no Weightloom recipe. Run the workflow's JSON file instead.")
    graph = checked(recipe.get("nodes"), f"The recipe in {path}")
    for node in graph.values():
        if node["inputs"].get("if_exists", "number") != "number":  # making a file again must not replace it
            node["inputs"]["if_exists"] = "number"
        if node["inputs"].pop("thumbnail", None) and _THUMBNAIL in metadata:  # only ComfyUI can make it again
            node["inputs"]["entries"] = f"{node['inputs'].get('entries', '')}\n{_THUMBNAIL} = {metadata[_THUMBNAIL]}"
    drawing = parse_object(metadata["workflow"], f"The workflow in {path}") if "workflow" in metadata else None
    return Workflow(graph, drawing, recipe)


def apply_settings(graph: Graph, settings: Iterable[str]) -> None:
    """Apply each `NODE.INPUT=VALUE`, where NODE is an id, or a title or type that only one node has."""
    for setting in settings:
        target, equals, value = setting.partition("=")
        name, _, field = target.rpartition(".")
        if not (equals and name and field):
            raise WeightloomError(f"--set {setting} is not of the form NODE.INPUT=VALUE.")
        found = [name] if name in graph else [node_id for node_id in graph if name in _names(graph, node_id)]
        if len(found) != 1:
            choices = some([title(graph, node_id) for node_id in found or graph], 20)
            raise WeightloomError(f"--set {setting} fits {len(found)} nodes. Use the number of one of: {choices}.")
        graph[found[0]]["inputs"][field] = value


def _names(graph: Graph, node_id: str) -> list[Any]:
    node, shown = graph[node_id], title(graph, node_id)
    meta = node.get("_meta")
    own_title = isinstance(meta, dict) and meta.get("title")
    return [
        node["class_type"],
        node["class_type"].removeprefix("Weightloom"),
        own_title,
        shown,
        shown.rpartition(" #")[0],
    ]
