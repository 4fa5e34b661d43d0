"""Routes for the editor. They run in a thread, and can read only what the drop-downs list."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from aiohttp import web
from server import PromptServer

from ...core import WeightloomError
from ...core.basics.json_text import Json, parse_object
from .. import catalogue


def add_routes(answers: Mapping[str, Callable[[Json], Json]]) -> None:
    for name, answer in answers.items():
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
