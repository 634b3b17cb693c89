"""Serves the metrics port: `/metrics`, `/healthz` and `/readyz`."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, disable_created_metrics, generate_latest

from lakestream.api.units import MIB
from lakestream.net.http import PortLimits, serving

# Anyone may connect here. The oldest connection is soon evicted, so the kubelet's probes get in.
LIMITS = PortLimits(connections=512, prelogin_connections=512, memory=4 * MIB, prelogin_seconds=0.1)


def probes(
    host: str, port: int, not_ready: Callable[[], str | None]
) -> AbstractAsyncContextManager[int]:
    """Serves until the block ends, and yields the port. `not_ready` gives the cause, or None.

    Health does not depend on the stores, so their outage restarts nothing.
    """
    disable_created_metrics()  # type: ignore[no-untyped-call]

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_PLAIN_0_0_4}
        return web.Response(body=generate_latest(), headers=headers)

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readiness(_: web.Request) -> web.Response:
        cause = not_ready()
        return web.Response(text=f"{cause or 'ok'}\n", status=503 if cause else 200)

    application = web.Application()
    application.add_routes(
        [web.get("/metrics", metrics), web.get("/healthz", health), web.get("/readyz", readiness)]
    )
    return serving(application, host, port, "--metrics-port", LIMITS)
