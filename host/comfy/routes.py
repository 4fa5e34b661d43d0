"""What the editor asks the server. Both routes read only what the drop-downs list, and write nothing."""

import asyncio
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from aiohttp import web
from server import PromptServer

from ...core import StateDict, WeightloomError
from ...core.basics import limits
from ...core.basics.json_text import parse_object
from ...graphs.api_format import NodeError, checked
from ...graphs.previewing import NotRunYet, preview
from ...nodes.load import state_of
from .. import catalogue
from ..recipes.recipe import unlike_recipe

Json = dict[str, Any]


def add_routes() -> None:
    for name, answer in (("preview", _preview), ("files", _files)):
        PromptServer.instance.routes.post(f"/weightloom/{name}")(_handler(answer))


def _handler(answer: Callable[[Json], Json]) -> Callable[..., Any]:
    def answered(body: bytes) -> Json:
        try:
            with catalogue.only_listed():
                return answer(parse_object(body, "The request"))
        except WeightloomError as error:
            return {"error": str(error)}

    async def handle(request: Any) -> Any:
        return web.json_response(await asyncio.to_thread(answered, await request.read()))

    return handle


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
        return {"waiting": error.cause if error.cause == catalogue.NOT_PICKED else f"First mend {error}"}
    for loaded in (it for it in outputs if isinstance(it, StateDict)):
        for name in unlike_recipe(request.get("sources"), loaded.sources):
            report.warn(f"{name} is not the file that the dropped model was made from, so the result will differ.")
    return {"report": asdict(report)}


def _files(request: Json) -> Json:
    """For each model's name, a text that changes with any of its files."""
    names = request.get("names")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise WeightloomError("The request lists no names.")
    limits.enforce(len(names), limits.GRAPH_NODES, "names", "The request")
    return {"files": {name: state_of(name) for name in set(names)}}
