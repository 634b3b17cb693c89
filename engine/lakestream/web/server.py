"""The broker's HTTP port: limits and login in front of the APIs that are mounted on it.

A client is checked by the login of the mount that its request was routed to, never by how the path
is spelled, and before any of its body is read.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import NamedTuple

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import Counter

from lakestream.api.access import Access
from lakestream.api.units import KIB, MIB
from lakestream.auth.login_backoff import TooManyAttempts
from lakestream.net.http import BODY_ERRORS, PortLimits, connection_of, head_bytes, serving
from lakestream.net.tls import Tls
from lakestream.web.auth import ACCESS, MAX_TOKEN_REQUEST_BYTES, AdminLogin, UserLogin
from lakestream.web.responses import HttpError, error_body

LIMITS = PortLimits(connections=1024, prelogin_connections=128, memory=16 * MIB, prelogin_seconds=3)
MAX_BODY_BYTES = 4 * MIB
MAX_ADMIN_BODY_BYTES = 32 * MIB
MAX_HEAD_BYTES = 32 * KIB
BODY_SECONDS = 30
# A user's request waits for a slot once it has arrived whole, which bounds what handlers hold.
# Each mount has so many slots for reads and as many for the rest, and no namespace gets them all.
MAX_HANDLERS = 4
MAX_NAMESPACE_HANDLERS = 3

REQUESTS = Counter("lakestream_http_requests_total", "HTTP requests answered.", ["api", "code"])


class Mount(NamedTuple):
    """One API on the port. Its prefix, without the slash, is the `api` label of its metrics."""

    prefix: str
    app: web.Application
    login: AdminLogin | UserLogin
    error_body: Callable[[HttpError], object] = error_body
    token_path: str | None = None  # Under the prefix: where a user trades a password for a token.


def listening(
    mounts: Sequence[Mount], host: str, port: int, tls: Tls | None
) -> AbstractAsyncContextManager[int]:
    """Serves the mounts until the block ends, and yields the port."""
    root = web.Application(middlewares=[_Admission(mounts).handle])
    for mount in mounts:
        if mount.token_path and isinstance(mount.login, UserLogin):
            # It is the root's route and not the mount's, so it asks for no login.
            root.router.add_post(mount.prefix + mount.token_path, mount.login.issue_token)
        root.add_subapp(mount.prefix, mount.app)
    return serving(root, host, port, "--http-port", LIMITS, tls)


class _Admission:
    """Takes each request through login, the size limits and the wait for a slot, in that order."""

    def __init__(self, mounts: Sequence[Mount]) -> None:
        self._mounts = {mount.app: mount for mount in mounts}
        self._slots = _semaphores(MAX_HANDLERS)
        self._namespace_slots = _semaphores(MAX_NAMESPACE_HANDLERS)

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        mount = next(filter(None, map(self._mounts.get, request.match_info.apps)), None)
        status = 500
        try:
            response = await self._serve(mount, request, handler)
            status = response.status
            return response
        except HttpError as error:
            status = error.status
            body = mount.error_body(error) if mount else error_body(error)
            response = web.json_response(body, status=status)
            if mount and status == 401:
                response.headers["WWW-Authenticate"] = f'{mount.login.scheme} realm="lakestream"'
            return response
        except web.HTTPException as error:
            status = error.status
            raise
        except asyncio.CancelledError as error:
            status = 400  # The client has left.
            raise error.with_traceback(None) from None  # Its frames would keep the body in a cycle.
        finally:
            REQUESTS.labels(mount.prefix.lstrip("/") if mount else "other", status).inc()

    async def _serve(
        self, mount: Mount | None, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        if head_bytes(request) > MAX_HEAD_BYTES:
            raise HttpError(431, f"A request's headers may hold at most {MAX_HEAD_BYTES} bytes")
        connection = connection_of(request)
        if mount is None:
            with connection.cancel_on_close():
                return await handler(await _with_body(request, MAX_TOKEN_REQUEST_BYTES))
        async with AsyncExitStack() as stack:
            with connection.cancel_on_close():
                access = request[ACCESS] = await _log_in(mount.login, request)
                connection.awaits_login, connection.trusted = False, mount.login.trusted
                limit = MAX_ADMIN_BODY_BYTES if connection.trusted else MAX_BODY_BYTES
                request = await _with_body(request, limit)
                if not connection.trusted:
                    queue = mount.prefix, request.method in ("GET", "HEAD")
                    await stack.enter_async_context(self._namespace_slots[queue, access.namespace])
                    await stack.enter_async_context(self._slots[queue])
            return await handler(request)


def _semaphores(size: int) -> defaultdict[object, asyncio.Semaphore]:
    return defaultdict(lambda: asyncio.Semaphore(size))


async def _log_in(login: AdminLogin | UserLogin, request: web.Request) -> Access:
    try:
        access = await login.check(request)
    except TooManyAttempts:
        raise HttpError(429, "Too many logins from this address have failed; try later") from None
    if access is None:
        raise HttpError(401, f"This needs {login.credentials}")
    return access


async def _with_body(request: web.Request, limit: int) -> web.Request:
    """Returns the request once its body has arrived."""
    if not request.body_exists:
        return request
    too_large = f"A request body may hold at most {limit} bytes"
    if (request.content_length or 0) > limit:
        raise HttpError(413, too_large)
    if request.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise HttpError(415, "Send the request body uncompressed")
    request = request.clone(client_max_size=limit)
    try:
        async with asyncio.timeout(BODY_SECONDS):
            await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise HttpError(413, too_large) from None
    except TimeoutError:
        raise HttpError(408, f"The request body took more than {BODY_SECONDS} s") from None
    except BODY_ERRORS as error:
        # The request keeps this error, whose frames would keep the body in a cycle.
        error.__traceback__ = None
        raise HttpError(400, "The request body is cut short or malformed") from None
    return request
