"""The one route: the editor sends the part of a graph that leads to a node, and gets that node's preview."""

import asyncio
from dataclasses import asdict
from typing import Any

from aiohttp import web
from server import PromptServer

from ...core import WeightloomError
from ...core.formats.json_text import parse_object
from ...graphs.api_format import checked
from ...graphs.running import preview
from .. import catalogue


def add_routes() -> None:
    @PromptServer.instance.routes.post("/weightloom/preview")  # type: ignore[untyped-decorator]
    async def handle(request: Any) -> Any:
        return web.json_response(await asyncio.to_thread(_answer, await request.read()))


def _answer(body: bytes) -> dict[str, Any]:
    try:
        request = parse_object(body, "The request")
        graph, node_id = checked(request.get("graph"), "The request"), str(request.get("node"))
        if node_id not in graph or not graph[node_id]["class_type"].startswith("Weightloom"):
            raise WeightloomError("The request names no Weightloom node.")
        with catalogue.only_listed():
            return {"report": asdict(preview(graph, node_id))}
    except WeightloomError as error:
        return {"error": str(error)}
