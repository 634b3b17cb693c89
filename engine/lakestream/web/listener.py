"""The HTTP port: TLS, limits and authentication in front of the three applications.

A caller is checked by the application that its request was routed to, never by how the path is
spelled, and before any of its body is read.
"""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from http import HTTPStatus
from typing import cast

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import Counter

from lakestream.kafka.authentication import Authenticator
from lakestream.kafka.throttle import Throttled
from lakestream.web.caller import ACCESS
from lakestream.web.connections import Connection, Connections
from lakestream.web.gate import MAX_TOKEN_REQUEST_BYTES, Gate

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 4 * 2**20
MAX_ADMIN_BODY_BYTES = 32 * 2**20
MAX_HEAD_BYTES = 32 * 1024
MAX_CONNECTIONS = 1024
IDLE_SECONDS = 75
BODY_SECONDS = 30
HANDSHAKE_SECONDS = 10
# Users' requests with a body above this size take turns, which bounds the memory they hold.
_SMALL_BODY_BYTES = 16 * 1024
_LARGE_BODIES = 4
_TOKEN_PATH = "/iceberg/v1/oauth/tokens"

REQUESTS = Counter("lakestream_http_requests_total", "HTTP requests answered.", ["api", "status"])


@asynccontextmanager
async def listening(
    *,
    host: str,
    port: int,
    tls: ssl.SSLContext | None,
    admin_token: str | None,
    authenticator: Authenticator,
    admin: web.Application | None = None,
    registry: web.Application | None = None,
    iceberg: web.Application | None = None,
) -> AsyncIterator[int]:
    """Serves until the block ends, and yields the port. With no admin token, `/v1` is shut."""
    gate = Gate(authenticator, admin_token)
    mounts = {"v1": admin, "registry": registry, "iceberg": iceberg}
    applications = {api: web.Application() if app is None else app for api, app in mounts.items()}
    connections = Connections()
    root = web.Application(middlewares=[_Front(gate, applications, connections).handle])
    root.router.add_post(_TOKEN_PATH, gate.issue_token)
    for api, application in applications.items():
        root.add_subapp(f"/{api}", application)
    runner = web.AppRunner(
        root,
        access_log=None,
        logger=logger,
        auto_decompress=False,
        keepalive_timeout=IDLE_SECONDS,
        read_bufsize=_SMALL_BODY_BYTES,
        shutdown_timeout=5,
    )
    await runner.setup()

    def connect() -> asyncio.Protocol:
        assert runner.server is not None
        has_room = connections.make_room(MAX_CONNECTIONS)
        return Connection(connections, runner.server()) if has_room else _Full()

    try:
        server = await asyncio.get_running_loop().create_server(
            connect, host, port, ssl=tls, ssl_handshake_timeout=HANDSHAKE_SECONDS if tls else None
        )
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
    finally:
        await runner.cleanup()


class _Front:
    def __init__(
        self, gate: Gate, applications: dict[str, web.Application], connections: Connections
    ) -> None:
        self._gate = gate
        self._connections = connections
        self._apis = {application: api for api, application in applications.items()}
        self._large_bodies = asyncio.Semaphore(_LARGE_BODIES)

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        api = next((self._apis[app] for app in request.match_info.apps if app in self._apis), "")
        connection = self._connections.open.get(request.protocol)
        if connection is None:
            return _refusal(api, 400, "The connection is closed")
        status, answer_bytes = 500, 0
        try:
            response = await self._admit(api, request, handler, connection)
            status = response.status
            answer_bytes = 0 if api == "v1" else response.content_length or 0
            return response
        except web.HTTPException as error:
            status = error.status
            raise
        finally:
            connection.accounted_for(request.content, answer_bytes)
            REQUESTS.labels(api or "other", status).inc()

    async def _admit(
        self, api: str, request: web.Request, handler: Handler, connection: Connection
    ) -> web.StreamResponse:
        head_bytes = _head_bytes(request)
        # A head that is refused stays charged, since aiohttp keeps it.
        connection.began(head_bytes if head_bytes <= MAX_HEAD_BYTES else 0)
        if head_bytes > MAX_HEAD_BYTES:
            return _refusal(
                api, 431, f"A request's headers may hold at most {MAX_HEAD_BYTES} bytes"
            )
        if not api:
            return await self._serve(api, request, handler, connection, MAX_TOKEN_REQUEST_BYTES)
        try:
            access = await (self._gate.admin if api == "v1" else self._gate.user)(request)
        except Throttled:
            return _refusal(api, 429, "Too many logins from this address have failed; try later")
        if access is None:
            needed = "the admin token" if api == "v1" else "a valid user name and password"
            return _refusal(api, 401, f"This needs {needed}")
        request[ACCESS], connection.logged_in = access, True
        limit = MAX_ADMIN_BODY_BYTES if api == "v1" else MAX_BODY_BYTES
        return await self._serve(api, request, handler, connection, limit)

    async def _serve(
        self, api: str, request: web.Request, handler: Handler, connection: Connection, limit: int
    ) -> web.StreamResponse:
        if not request.body_exists:
            return await handler(request)
        too_large = f"A request body may hold at most {limit} bytes"
        if (request.content_length or 0) > limit:
            return _refusal(api, 413, too_large)
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
            return _refusal(api, 415, "Send the request body uncompressed")
        request = request.clone(client_max_size=limit)
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout(BODY_SECONDS):
                    if api != "v1" and (request.content_length or limit) > _SMALL_BODY_BYTES:
                        await stack.enter_async_context(self._large_bodies)
                    connection.accounted_for(request.content)
                    await request.read()
            except web.HTTPRequestEntityTooLarge:
                return _refusal(api, 413, too_large)
            except TimeoutError:
                return _refusal(api, 408, f"The request body took more than {BODY_SECONDS} s")
            except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
                # The request keeps this error, whose frames would keep the body in a cycle.
                error.__traceback__ = None
                return _refusal(api, 400, "The request body is cut short or malformed")
            return await handler(request)


def _head_bytes(request: web.Request) -> int:
    line = f"{request.method} {request.raw_path} HTTP/1.1\r\n\r\n"
    return len(line) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers)


def _refusal(api: str, status: int, message: str) -> web.Response:
    """An error in the form that the API's clients show."""
    body: dict[str, object] = {"message": message}
    if api == "registry":
        body["error_code"] = status
    elif api == "iceberg":
        kind = "NotAuthorized" if status == 401 else HTTPStatus(status).phrase.replace(" ", "")
        body = {"error": {"message": message, "type": f"{kind}Exception", "code": status}}
    response = web.json_response(body, status=status)
    if status == 401:
        scheme = "Bearer" if api == "v1" else "Basic"
        response.headers["WWW-Authenticate"] = f'{scheme} realm="lakestream"'
    return response


class _Full(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        REQUESTS.labels("other", 503).inc()
        message = f"This broker already has {MAX_CONNECTIONS} HTTP connections\n"
        head = f"HTTP/1.1 503 Service Unavailable\r\nContent-Length: {len(message)}\r\n"
        answer = f"{head}Connection: close\r\n\r\n{message}"
        cast(asyncio.Transport, transport).write(answer.encode())
        transport.close()


def _without_request_text(record: logging.LogRecord) -> bool:
    """aiohttp quotes the line that it cannot parse, and that may be the Authorization header."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError):
        logger.debug("Refused a malformed HTTP request: %s", type(error).__name__)
        return False
    return True


logger.addFilter(_without_request_text)
