"""The metrics port: `/metrics`, `/healthz` and `/readyz`."""

import contextlib
from collections.abc import AsyncIterator, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, disable_created_metrics, generate_latest

from lakestream.api.units import MIB
from lakestream.net.acceptor import binding
from lakestream.net.http import Capacity, serving

# Anyone may connect here. The oldest soon gives way, so the kubelet's probes get in.
CAPACITY = Capacity(connections=512, strangers=512, memory=4 * MIB, stranger_seconds=0.1)


@contextlib.asynccontextmanager
async def probes(host: str, port: int, not_ready: Callable[[], str | None]) -> AsyncIterator[int]:
    """Yields the port. Health does not depend on the stores, so their outage restarts nothing."""
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(
            body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        )

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        cause = not_ready()
        return web.Response(text=f"{cause or 'ok'}\n", status=503 if cause else 200)

    application = web.Application()
    application.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", health), web.get("/readyz", readiness)]
    )
    async with contextlib.AsyncExitStack() as stack:
        with binding(host, port, "--metrics-port"):
            bound = await stack.enter_async_context(
                serving(application, host, port, None, CAPACITY)
            )
        yield bound
