"""The metrics port: `/metrics`, `/healthz` and `/readyz`."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, disable_created_metrics, generate_latest

from lakestream.api.errors import InvalidArgument

# Anyone may connect here, so a connection must hold little.
_SMALL_REQUESTS: dict[str, Any] = {"max_headers": 24, "max_field_size": 2048, "read_bufsize": 4096}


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
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, **_SMALL_REQUESTS)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise InvalidArgument(
                f"cannot listen on {host}:{port} ({error.strerror}); choose another --metrics-port"
            ) from None
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
