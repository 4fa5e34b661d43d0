"""Answers to the editor's requests. Nothing here writes a file."""

from dataclasses import asdict

from ..core import WeightloomError
from ..core.basics import limits
from ..core.basics.json_text import Json
from ..host import catalogue, lora_lists
from ..host.mentions import mentions
from ..host.messages import shortened
from ..host.recipes.record import Record, discrepancies, fingerprints_of, mended_texts
from .api_format import NodeError, checked, title
from .previewing import NotRunYet, preview


def _preview(request: Json) -> Json:
    """A node's `report`, its own `error`, or what it is `waiting` for."""
    graph, node_id = checked(request.get("graph"), "The request"), str(request.get("node"))
    if node_id not in graph or not graph[node_id]["class_type"].startswith("Weightloom"):
        raise WeightloomError("The request names no Weightloom node.")
    try:
        report, _ = preview(graph, node_id)
    except NotRunYet as cause:
        return {"waiting": f"Run once to see the blocks: they come from {cause}."}
    except NodeError as error:
        if error.node_id == node_id:
            return {"waiting" if error.cause == catalogue.NOT_PICKED else "error": shortened(error.cause)}
        if error.cause == catalogue.NOT_PICKED:
            return {"waiting": error.cause}
        return {"waiting": f"First mend {title(graph, error.node_id)}: {shortened(error.cause)}", "is_blocked": True}
    return {"report": asdict(report)}


def _files(request: Json) -> Json:
    """For each model's name and each list of LoRAs, a text that changes with any of its files."""
    names, lists = request.get("names", []), request.get("lists", [])
    if not all(isinstance(it, list) and all(isinstance(text, str) for text in it) for it in (names, lists)):
        raise WeightloomError("The request lists no names.")
    limits.enforce(len(names) + len(lists), limits.GRAPH_NODES, "names", "The request")
    states = {name: catalogue.state_of(name) for name in set(names)}
    return {"files": states | {text: lora_lists.state_of(text) for text in set(lists)}}


def _models(request: Json) -> Json:
    """Holds the models of `graph` against a `record` that came with the graph `before`.

    `lost` are those that are missing or were found elsewhere, and `edits` the changes of text that use the found ones.
    `models` are the fingerprints to save with the workflow, which come back as `carried`.
    """
    graph, before = (checked(request.get(name), "The request") for name in ("graph", "before"))
    record, is_recipe = Record(request.get("record")), bool(request.get("is_recipe"))
    gone = {it.typed for it in mentions(graph) if not it.path and not (is_recipe and record.knows(it.typed))}
    record.models |= {name: it for name, it in Record(request.get("carried")).models.items() if name in gone}
    expected = {it.typed for it in mentions(before)} | record.models.keys()  # not a name that is being typed
    found = [it for it in discrepancies(record, before, graph, is_recipe) if it.recorded_as in expected]
    made = "the dropped model" if is_recipe else "this workflow"
    recorded = {it.typed: record.models[it.typed] for it in mentions(graph) if it.typed in record.models}
    return {
        "lost": list({it.mention.typed: it.found for it in found if it.is_missing or it.found}.items()),
        "edits": [(graph[node]["inputs"][name], text) for (node, name), text in mended_texts(graph, found).items()],
        "warnings": [(it.mention.reader, it.warning(made)) for it in found if not it.is_missing],
        "models": recorded | fingerprints_of(graph),
    }


ANSWERS = {"preview": _preview, "files": _files, "models": _models}
