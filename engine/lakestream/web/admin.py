"""The admin API under `/v1`: the operator's way into the engine, and `lakestream status`.

Tables are not read here: their libraries and secrets belong to the compactor.
"""

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.admin.service import Admin
from lakestream.api import admin
from lakestream.api.errors import InvalidArgument, LakestreamError


def application(calls: Admin) -> web.Application:
    async def state(request: web.Request) -> web.Response:
        since = msgspec.convert(request.query.get("since", "0"), int, strict=False)
        return _json(await calls.state(admin.Known(request.query.get("cluster", ""), since)))

    async def apply(request: web.Request) -> web.Response:
        return _json(await calls.apply(*admin.read_request(await request.read())))

    async def status(request: web.Request) -> web.Response:
        return _json(await calls.status.overview())

    app = web.Application(middlewares=[_errors_as_messages])
    app.add_routes(
        [web.get("/state", state), web.post("/apply", apply), web.get("/status", status)]
    )
    app.on_cleanup.append(lambda _: calls.close())
    return app


@web.middleware
async def _errors_as_messages(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (msgspec.DecodeError, InvalidArgument, UnicodeDecodeError, RecursionError) as error:
        return _json({"message": str(error)}, 400)
    except LakestreamError as error:
        return _json({"message": str(error)}, 503)


def _json(value: object, status: int = 200) -> web.Response:
    body = msgspec.json.encode(value)
    return web.Response(body=body, status=status, content_type="application/json")
