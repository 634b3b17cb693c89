"""The HTTP port's connections, and the memory that they hold together.

aiohttp limits each header and each queue, but their product is far more than a pod has, and most of
it can be filled without logging in. So a connection is charged for what it has sent that no request
accounts for, and for its last answer, which aiohttp keeps until the next. Past the budget, those
that hold most are closed.
"""

import asyncio
import logging
from typing import cast

from aiohttp import StreamReader, web

from lakestream.api.units import MIB
from lakestream.kafka.errors import complain

log = logging.getLogger(__name__)

MEMORY_BYTES = 24 * MIB


class Connections:
    def __init__(self) -> None:
        self.held = 0
        self.open: dict[web.RequestHandler, Connection] = {}  # Oldest first.

    def make_room(self, limit: int) -> bool:
        """Peers that never log in must not keep out those who would."""
        if len(self.open) < limit:
            return True
        stranger = next((each for each in self.open.values() if not each.logged_in), None)
        if stranger:
            stranger.drop(f"the broker has {limit} HTTP connections, its limit")
        return stranger is not None


class Connection(asyncio.Protocol):
    """Stands between a transport and aiohttp's handler."""

    def __init__(self, connections: Connections, handler: web.RequestHandler) -> None:
        self.logged_in = False
        self._all, self._handler = connections, handler
        self._received = self._answer = self._held = 0
        self._body: StreamReader | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._all.open[self._handler] = self
        self._handler.connection_made(transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._forget()
        self._handler.connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        self._handler.data_received(data)
        self._count()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def began(self, head_bytes: int) -> None:
        """A request is being handled, so the one before it has been let go."""
        self._received -= head_bytes + (self._body.total_bytes if self._body else 0)
        self._body, self._answer = None, 0
        self._count()

    def accounted_for(self, body: StreamReader, answer_bytes: int = 0) -> None:
        """The request's body is bounded elsewhere, or is being discarded."""
        self._body, self._answer = body, answer_bytes
        self._count()

    def drop(self, why: str) -> None:
        peer = (self._transport.get_extra_info("peername") or ("a client",))[0]
        complain(log, "http", "Closed the HTTP connection of %s: %s", peer, why)
        self._forget()
        self._transport.abort()

    def _forget(self) -> None:
        if self._all.open.pop(self._handler, None):
            self._all.held -= self._held

    def _count(self) -> None:
        everyone = self._all
        if self._handler not in everyone.open:
            return
        unexplained = max(self._received - (self._body.total_bytes if self._body else 0), 0)
        # No single answer is too large to be sent.
        held = unexplained + min(self._answer, MEMORY_BYTES // 2)
        everyone.held, self._held = everyone.held + held - self._held, held
        while everyone.held > MEMORY_BYTES:
            largest = max(everyone.open.values(), key=lambda each: each._held)
            largest.drop("it holds the most of the memory for HTTP, which is spent")
