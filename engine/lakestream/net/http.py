"""Serves an aiohttp application with bounded connections and memory.

aiohttp limits each header and each queue, but their product is far more than a pod has, and most of
it can be filled without logging in. So a connection is charged for all that it has sent, and for
its last response, which aiohttp keeps until the next. It counts from the moment it is accepted, and
its transport buffers nothing.

This is the only module that uses aiohttp's internals: it drives aiohttp's protocol object through a
transport of its own. Importing it fails if one of them is gone.
"""

import asyncio
import contextlib
import logging
import pkgutil
import socket
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.net.acceptor import Acceptor, bind
from lakestream.net.channel import Channel
from lakestream.net.prelogin import PreLoginConnections
from lakestream.net.tls import Tls
from lakestream.runtime.evicting_budget import Charge, EvictingBudget
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)


def _internal(name: str) -> Any:
    with contextlib.suppress(ImportError, AttributeError):
        found = pkgutil.resolve_name(name)
        # A protocol that drops a method inherits asyncio's, which does nothing.
        if found is not getattr(asyncio.Protocol, name.rpartition(".")[2], None):
            return found
    raise ImportError(
        f"Lakestream needs {name}, which aiohttp {aiohttp.__version__} lacks;"
        " install a version of aiohttp that Lakestream's requirements allow"
    )


_HOOKS = "connection_made", "connection_lost", "data_received", "pause_writing", "resume_writing"
for _hook in _HOOKS:
    _internal(f"aiohttp.web:RequestHandler.{_hook}")
_internal("aiohttp:StreamReader.total_bytes")
_ParseError: type[Exception] = _internal("aiohttp.http:HttpProcessingError")

# What reading a request's body raises when it is cut short or malformed.
BODY_ERRORS = (ConnectionError, _ParseError, web.RequestPayloadError)

HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 75
_READ_BYTES = 16 * KIB
_LINE_COST = 256  # The bytes that aiohttp spends on a header, however short.
_SHORTEST_LINE = 4


@dataclass(frozen=True)
class PortLimits:
    """What all the connections of one HTTP port may take together."""

    connections: int
    prelogin_connections: int  # Of those, the ones that have not logged in.
    memory: int
    prelogin_seconds: float = 0  # How long such a connection is safe from eviction by a new one.


@contextlib.asynccontextmanager
async def serving(
    application: web.Application,
    host: str,
    port: int,
    flag: str,
    limits: PortLimits,
    tls: Tls | None = None,
) -> AsyncIterator[int]:
    """Serves until the block ends, and yields the port. An error in binding it names `flag`."""
    application.middlewares.insert(0, _charging)
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=logger,
        auto_decompress=False,
        keepalive_timeout=IDLE_SECONDS,
        read_bufsize=_READ_BYTES,
        shutdown_timeout=5,
    )
    await runner.setup()
    assert runner.server is not None
    connections = _Connections(runner.server, tls, limits)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(connections.close)
        stack.push_async_callback(runner.cleanup)
        listening = bind(host, port, flag)
        acceptor = Acceptor(listening, connections.admit, connections.prelogin.admits_another)
        stack.callback(acceptor.close)
        yield acceptor.port


class _Connections:
    def __init__(self, server: web.Server, tls: Tls | None, limits: PortLimits) -> None:
        self.budget = EvictingBudget(limits.memory)
        self.evicted_bytes = 0  # Held by evicted connections that have not ended yet.
        self.open: dict[Connection, None] = {}  # By their last request, oldest first.
        self.prelogin: PreLoginConnections[Connection] = PreLoginConnections(
            limits.prelogin_connections, limits.prelogin_seconds
        )
        self.tasks: set[asyncio.Task[None]] = set()
        self._server, self._tls, self._limits = server, tls, limits

    def admit(self, connected: socket.socket, client_host: str) -> None:
        channel = Channel(connected, self._tls)
        # At either limit an old connection goes, so nobody can keep new clients out by holding all.
        if oldest := self.prelogin.next_to_evict():
            limit = self._limits.prelogin_connections
            oldest.drop(f"{limit} connections have not logged in, the limit")
        elif len(self.open) >= self._limits.connections:
            next(iter(self.open)).drop(f"the port has {len(self.open)} connections, its limit")
        Connection(self, channel, client_host, self._server())

    async def wait_for_evicted(self) -> None:
        """Pauses reading while much evicted memory is yet to be freed by the event loop."""
        while self.evicted_bytes > self.budget.limit:
            await asyncio.sleep(0)

    async def close(self) -> None:
        for connection in list(self.open):
            connection.abort()
        await asyncio.gather(*self.tasks, return_exceptions=True)


class Connection(asyncio.Transport):
    """One client's connection: aiohttp's transport, charged for what aiohttp holds for it."""

    def __init__(
        self, port: _Connections, channel: Channel, client_host: str, handler: web.RequestHandler
    ) -> None:
        super().__init__({"peername": (client_host, 0)})
        self.awaits_login = True
        self.trusted = False  # True once it has shown the admin token: it is then not charged.
        self._port, self._channel, self._handler = port, channel, handler
        self._charge = Charge(port.budget, self._evict)
        # What has arrived since the current request's head, in bytes and in lines.
        self._received = self._lines = 0
        self._body: aiohttp.StreamReader | None = None
        self._head_cost = self._evicted_bytes = 0
        self._response_bytes: int | None = None
        self._waiting: asyncio.Task[Any] | None = None
        self._may_read = asyncio.Event()
        self._may_read.set()
        self._unsent: deque[Bytes] = deque()
        self._sender: asyncio.Task[None] | None = None
        self._closing = False
        self._task = asyncio.create_task(self._serve())
        self._task.add_done_callback(self._ended)
        port.open[self] = None
        port.prelogin.add(self)
        port.tasks.add(self._task)

    def begin_request(self, request: web.BaseRequest) -> None:
        """Starts charging for this request, in place of the last, which aiohttp has let go."""
        head = head_bytes(request)
        self._received = max(self._received - self._body_bytes() - head, 0)
        self._head_cost = 2 * head + _LINE_COST * len(request.raw_headers)
        self._body, self._response_bytes = request.content, None
        self._port.open[self] = self._port.open.pop(self)
        self._charge.resize(0)
        self._recharge()

    def end_request(self, size: int) -> None:
        """Charges for the response in place of the body, whose rest aiohttp will discard."""
        self._response_bytes = size
        self._recharge()

    @contextlib.contextmanager
    def cancel_on_close(self) -> Iterator[None]:
        """Cancels the block when the connection ends. Nothing else bounds the waiting requests."""
        if self._closing:
            raise asyncio.CancelledError
        self._waiting = asyncio.current_task()
        try:
            yield
        finally:
            self._waiting = None

    def drop(self, why: str) -> None:
        peer = self.get_extra_info("peername")[0]
        warn_rate_limited(logger, "http", "Closed the HTTP connection of %s: %s", peer, why)
        self.abort()

    def write(self, data: Bytes) -> None:
        if self._closing:
            return
        self._unsent.append(data)
        if self._sender is None and not self._flush():
            self._handler.pause_writing()
            self._sender = asyncio.create_task(self._send())

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    def is_closing(self) -> bool:
        return self._closing

    def close(self) -> None:
        """aiohttp closes only once its responses have been sent, or when it gives up on them."""
        if not self._closing:
            self._channel.send_close_notify()
            self.abort()

    def abort(self) -> None:
        self._closing = True
        self._port.open.pop(self, None)
        self._port.prelogin.discard(self)
        self._charge.resize(0)
        self._unsent.clear()
        for task in filter(None, (self._waiting, self._sender, self._task)):
            task.cancel()

    async def _serve(self) -> None:
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self._channel.handshake()
            self._handler.connection_made(self)
            while True:
                await self._may_read.wait()
                await self._channel.readable()
                await self._port.wait_for_evicted()
                if data := self._channel.receive(_READ_BYTES):
                    self._received += len(data)
                    self._lines += data.count(b"\n")
                    self._handler.data_received(data)
                    self._recharge()
                del data
        except (EOFError, OSError):
            pass
        except Exception:
            logger.exception("An HTTP connection failed")

    def _ended(self, task: asyncio.Task[None]) -> None:
        self.abort()
        self._port.tasks.discard(task)
        self._port.evicted_bytes -= self._evicted_bytes
        self._channel.close()
        self._handler.connection_lost(None)
        self._body = None
        del self._handler  # Or what it holds would wait for the cycle collector.

    def _flush(self) -> bool:
        """Sends what the kernel takes now, and returns whether that was all."""
        try:
            self._channel.send(self._unsent)
        except OSError:
            self.abort()
        return not self._unsent

    async def _send(self) -> None:
        try:
            while not self._flush():
                async with asyncio.timeout(IDLE_SECONDS):
                    await self._channel.writable()
        except TimeoutError:
            self.abort()
        else:
            self._sender = None
            self._handler.resume_writing()

    def _evict(self, size: int) -> None:
        self._evicted_bytes = size
        self._port.evicted_bytes += size
        self.drop("it has held the most of the memory for HTTP, which is spent")

    def _body_bytes(self) -> int:
        return self._body.total_bytes if self._body else 0

    def _recharge(self) -> None:
        body = self._body_bytes()
        ahead = max(self._received - body, 0)  # The heads of pipelined requests.
        self._lines = min(self._lines, ahead // _SHORTEST_LINE)
        current = body if self._response_bytes is None else self._response_bytes
        held = self._head_cost + current + ahead + _LINE_COST * self._lines
        self._charge.resize(0 if self.trusted or self._closing else held)


def connection_of(request: web.BaseRequest) -> Connection:
    """Returns the connection of a request, or refuses the request if that is closed."""
    connection = request.transport
    if not isinstance(connection, Connection) or connection.is_closing():
        raise web.HTTPBadRequest(text="The connection is closed")
    return connection


@web.middleware
async def _charging(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection, size = connection_of(request), 0
    connection.begin_request(request)
    try:
        response = await handler(request)
        size = response.content_length or 0
        if "Transfer-Encoding" in request.headers:
            response.force_close()  # The framing of its chunks would stay charged.
        return response
    finally:
        connection.end_request(size)


def head_bytes(request: web.BaseRequest) -> int:
    """Returns the size of the request line and the headers."""
    line = f"{request.method} {request.raw_path} HTTP/1.1\r\n\r\n"
    return len(line) + sum(len(name) + len(value) + 4 for name, value in request.raw_headers)


def _without_request_text(record: logging.LogRecord) -> bool:
    """Drops aiohttp's log of a line that it cannot parse, which may be the Authorization header."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, _ParseError):
        logger.debug("Refused a malformed HTTP request: %s", type(error).__name__)
        return False
    return True


logger.addFilter(_without_request_text)
