"""The routes of the admin API, which the operator and the `lakestream` command call.

Tables are not read here: their libraries and secrets belong to the compactor.
"""

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.admin.service import Admin
from lakestream.api import admin
from lakestream.api.errors import InvalidArgument, LakestreamError
from lakestream.web.responses import json_response


def application(service: Admin) -> web.Application:
    async def state(request: web.Request) -> web.Response:
        since = msgspec.convert(request.query.get("since", "0"), int, strict=False)
        known = admin.Known(request.query.get("cluster", ""), since)
        return json_response(await service.state(known))

    async def apply(request: web.Request) -> web.Response:
        return json_response(await service.apply(*admin.read_request(await request.read())))

    async def status(request: web.Request) -> web.Response:
        return json_response(await service.status.overview())

    async def journal(request: web.Request) -> web.Response:
        return json_response(await service.journal())

    async def redrive(request: web.Request) -> web.Response:
        wanted = msgspec.json.decode(await request.read(), type=admin.RedriveRequest)
        return json_response(await service.redrive(wanted))

    app = web.Application(middlewares=[_errors_as_messages])
    app.add_routes(
        [
            web.get("/state", state),
            web.post("/apply", apply),
            web.get("/status", status),
            web.get("/journal", journal),
            web.post("/redrive", redrive),
        ]
    )
    app.on_cleanup.append(lambda _: service.close())
    return app


@web.middleware
async def _errors_as_messages(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (msgspec.DecodeError, InvalidArgument, UnicodeDecodeError, RecursionError) as error:
        return json_response({"message": str(error)}, 400)
    except LakestreamError as error:
        return json_response({"message": str(error)}, 503)
