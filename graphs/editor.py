"""Answers to the editor's requests. Nothing here writes a file."""

from dataclasses import asdict

from ..core import StateDict, WeightloomError
from ..core.basics import limits
from ..core.basics.json_text import Json
from ..host import catalogue
from ..host.recipes.recipe import unlike_recipe
from .api_format import NodeError, checked
from .previewing import NotRunYet, preview


def _preview(request: Json) -> Json:
    """A node's `report`, its own `error`, or what it is `waiting` for. `sources` are those of a dropped recipe."""
    graph, node_id = checked(request.get("graph"), "The request"), str(request.get("node"))
    if node_id not in graph or not graph[node_id]["class_type"].startswith("Weightloom"):
        raise WeightloomError("The request names no Weightloom node.")
    try:
        report, outputs = preview(graph, node_id)
    except NotRunYet as cause:
        return {"waiting": f"Run once to see the blocks: they come from {cause}."}
    except NodeError as error:
        if error.node_id == node_id:
            return {"waiting" if error.cause == catalogue.NOT_PICKED else "error": error.cause}
        if error.cause == catalogue.NOT_PICKED:
            return {"waiting": error.cause}
        return {"waiting": f"First mend {error}", "is_blocked": True}
    state_dicts = [it for it in outputs if isinstance(it, StateDict)]
    for loaded in state_dicts:
        for name in unlike_recipe(request.get("sources"), loaded.provenance.sources):
            report.warn(f"{name} is not the file that the dropped model was made from, so the result will differ.")
    return {"report": asdict(report)}


def _files(request: Json) -> Json:
    """For each model's name, a text that changes with any of its files."""
    names = request.get("names")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise WeightloomError("The request lists no names.")
    limits.enforce(len(names), limits.GRAPH_NODES, "names", "The request")
    return {"files": {name: catalogue.state_of(name) for name in set(names)}}


ANSWERS = {"preview": _preview, "files": _files}
