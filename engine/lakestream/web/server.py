"""The HTTP port: TLS, limits and authentication in front of the three applications.

A caller is checked by the application that its request was routed to, never by how the path is
spelled, and before any of its body is read.
"""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from http import HTTPStatus

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler
from prometheus_client import Counter

from lakestream.api.access import Access
from lakestream.api.units import KIB, MIB
from lakestream.auth.authenticator import Authenticator
from lakestream.auth.login_backoff import Throttled
from lakestream.net.http import Capacity, connection_of, head_bytes, serving
from lakestream.net.tls import Tls
from lakestream.web.auth import ACCESS, MAX_TOKEN_REQUEST_BYTES, Gate

CAPACITY = Capacity(connections=1024, strangers=128, memory=16 * MIB, stranger_seconds=3)
MAX_BODY_BYTES = 4 * MIB
MAX_ADMIN_BODY_BYTES = 32 * MIB
MAX_HEAD_BYTES = 32 * KIB
BODY_SECONDS = 30
# Users' requests take turns once they have arrived whole, which bounds what their handlers hold.
# Each API has turns for reads and turns for the rest, and no namespace gets all of them.
TURNS = 4
TURNS_OF_NAMESPACE = 3
_TOKEN_PATH = "/iceberg/v1/oauth/tokens"

REQUESTS = Counter("lakestream_http_requests_total", "HTTP requests answered.", ["api", "code"])


def listening(
    *,
    host: str,
    port: int,
    tls: Tls | None,
    admin_token: str | None,
    authenticator: Authenticator,
    admin: web.Application | None = None,
    registry: web.Application | None = None,
    iceberg: web.Application | None = None,
) -> AbstractAsyncContextManager[int]:
    """Serves until the block ends, and yields the port. With no admin token, `/v1` is shut."""
    gate = Gate(authenticator, admin_token)
    mounts = {"v1": admin, "registry": registry, "iceberg": iceberg}
    applications = {api: web.Application() if app is None else app for api, app in mounts.items()}
    root = web.Application(middlewares=[_Front(gate, applications).handle])
    root.router.add_post(_TOKEN_PATH, gate.issue_token)
    for api, application in applications.items():
        root.add_subapp(f"/{api}", application)
    return serving(root, host, port, tls, CAPACITY)


class _Refused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class _Turns:
    def __init__(self) -> None:
        self._all = asyncio.Semaphore(TURNS)
        self._namespaces: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(TURNS_OF_NAMESPACE)
        )

    @asynccontextmanager
    async def of(self, namespace: str) -> AsyncIterator[None]:
        async with self._namespaces[namespace], self._all:
            yield


class _Front:
    def __init__(self, gate: Gate, applications: dict[str, web.Application]) -> None:
        self._gate = gate
        self._apis = {application: api for api, application in applications.items()}
        self._turns: defaultdict[tuple[str, bool], _Turns] = defaultdict(_Turns)

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        api = next((self._apis[app] for app in request.match_info.apps if app in self._apis), "")
        status = 500
        try:
            response = await self._serve(api, request, handler)
            status = response.status
            return response
        except _Refused as refused:
            status = refused.status
            return _refusal(api, status, str(refused))
        except web.HTTPException as error:
            status = error.status
            raise
        except asyncio.CancelledError as error:
            status = 400  # The client has left.
            raise error.with_traceback(None) from None  # Its frames would keep the body in a cycle.
        finally:
            REQUESTS.labels(api or "other", status).inc()

    async def _serve(self, api: str, request: web.Request, handler: Handler) -> web.StreamResponse:
        if head_bytes(request) > MAX_HEAD_BYTES:
            raise _Refused(431, f"A request's headers may hold at most {MAX_HEAD_BYTES} bytes")
        connection = connection_of(request)
        if not api:
            with connection.waiting():
                return await handler(await _with_body(request, MAX_TOKEN_REQUEST_BYTES))
        async with AsyncExitStack() as stack:
            with connection.waiting():
                access = request[ACCESS] = await self._log_in(api, request)
                connection.awaits_login, connection.trusted = False, api == "v1"
                limit = MAX_ADMIN_BODY_BYTES if connection.trusted else MAX_BODY_BYTES
                request = await _with_body(request, limit)
                if not connection.trusted:
                    turns = self._turns[api, request.method in ("GET", "HEAD")]
                    await stack.enter_async_context(turns.of(access.namespace))
            return await handler(request)

    async def _log_in(self, api: str, request: web.Request) -> Access:
        try:
            access = await (self._gate.admin if api == "v1" else self._gate.user)(request)
        except Throttled:
            why = "Too many logins from this address have failed; try later"
            raise _Refused(429, why) from None
        if access is None:
            needed = "the admin token" if api == "v1" else "a valid user name and password"
            raise _Refused(401, f"This needs {needed}")
        return access


async def _with_body(request: web.Request, limit: int) -> web.Request:
    """The request, once its body has arrived."""
    if not request.body_exists:
        return request
    too_large = f"A request body may hold at most {limit} bytes"
    if (request.content_length or 0) > limit:
        raise _Refused(413, too_large)
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise _Refused(415, "Send the request body uncompressed")
    request = request.clone(client_max_size=limit)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _Refused(413, too_large) from None
    except TimeoutError:
        raise _Refused(408, f"The request body took more than {BODY_SECONDS} s") from None
    except (ConnectionError, HttpProcessingError, web.RequestPayloadError) as error:
        # The request keeps this error, whose frames would keep the body in a cycle.
        error.__traceback__ = None
        raise _Refused(400, "The request body is cut short or malformed") from None
    return request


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
