"""Runs one client connection: it reads requests, and writes their responses in the same order.

Invariants:

- Pipelined requests of one API take effect in the order they arrived, and overlap while they wait.
  Any other request is read only when all earlier ones have their responses.
- A request stays charged to its budget until nothing holds its bytes, even after the client left.
- Whatever goes wrong here closes this connection and no other.
"""

import asyncio
import contextlib
import logging
import ssl
from collections import deque
from collections.abc import Awaitable, Callable

from prometheus_client import Counter

from lakestream.api.errors import MustStop, StoreUnavailable
from lakestream.kafka.context import Client
from lakestream.kafka.server.admission import Admission
from lakestream.kafka.server.dispatch import Call, dispatch
from lakestream.kafka.server.frames import Frames
from lakestream.kafka.wire.codec import Malformed
from lakestream.kafka.wire.errors import Disconnect
from lakestream.net.channel import Channel
from lakestream.runtime.logging import warn_rate_limited

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 2  # How long to wait for a peer that is leaving.

_DROPPED = Counter(
    "lakestream_kafka_dropped_connections_total", "Connections the broker closed.", ["reason"]
)


def report_drop(host: str, reason: str, detail: str) -> None:
    _DROPPED.labels(reason).inc()
    if reason != "idle":
        warn_rate_limited(logger, reason, "Closed the Kafka connection of %s: %s", host, detail)


class Connection:
    """Serves one client with two tasks: one queues its requests, and one responds to the oldest."""

    def __init__(self, channel: Channel, client: Client) -> None:
        self._client, self._channel, self._limits = client, channel, client.broker.limits
        self._frames = Frames(channel)
        self._admission = Admission(client, channel, self._frames)
        self._calls: deque[Call] = deque()
        self._called = asyncio.Event()
        self._responded = asyncio.Event()
        self._ended = asyncio.Event()
        self._dropped = False

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def activity(self) -> tuple[bool, float]:
        """Sort key for closing connections under memory pressure: least recently active first.

        A connection with a request in progress, such as a parked JoinGroup, sorts last.
        """
        return bool(self._calls) and not self._frames.blocked, self._frames.active_at

    @property
    def awaits_login(self) -> bool:
        """Whether the peer has yet to send a request, or to log in."""
        return not self.ended and not (self._admission.requests and self._client.logged_in)

    async def serve(self) -> None:
        receiver = asyncio.create_task(self._guarded(self._receive))
        responder = asyncio.create_task(self._guarded(self._respond))
        try:
            await self._ended.wait()
            receiver.cancel()
            with contextlib.suppress(TimeoutError, OSError):
                await self._wind_down(responder)
        finally:
            receiver.cancel()
            responder.cancel()
            await asyncio.wait([receiver, responder])
            self._channel.close()
            self._admission.close()
            for call in self._calls:
                if call.started:
                    call.started.add_done_callback(lambda _, r=call.reservation: r.release())  # type: ignore[misc]
                else:
                    call.reservation.release()
            self._calls.clear()  # They hold whole requests.

    def drain(self) -> None:
        """Reads no further request, responds to those it has, and closes."""
        self._client.closing = True
        self._ended.set()

    def drop(self, reason: str, detail: str) -> None:
        """Closes without responding."""
        if not self._dropped:
            report_drop(self._client.host, reason, detail)
        self._abandon()

    def check(self, now: float) -> None:
        """Enforces the time limits. The server calls it every second."""
        oldest = self._calls[0] if self._calls else None
        if why := self._admission.overdue(now, oldest):
            self.drop(*why)
        elif oldest and not oldest.started and self._channel.was_reset():
            self._abandon()  # Nothing is read while a request waits, so nothing else would notice.

    def _abandon(self) -> None:
        self._dropped = True
        self._responded.set()
        self._ended.set()

    async def _guarded(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except EOFError:
            pass
        except Malformed as error:
            report_drop(self._client.host, "malformed", str(error))
        except (Disconnect, MustStop, StoreUnavailable) as error:
            report_drop(self._client.host, "refused", str(error))
        except ssl.SSLEOFError:
            self._abandon()
        except ssl.SSLError as error:
            self.drop("tls", f"TLS failed with {error.reason}")
        except OSError:
            self._abandon()
        except Exception:
            logger.exception("A Kafka request from %s failed", self._client.host)
            _DROPPED.labels("error").inc()
        finally:
            self._responded.set()
            self._ended.set()

    async def _wind_down(self, responder: asyncio.Task[None]) -> None:
        closing = self._client.closing
        async with asyncio.timeout(self._limits.drain_seconds if closing else _CLOSE_SECONDS):
            while self._calls and not responder.done() and not self._dropped:
                self._responded.clear()
                await self._responded.wait()
        if closing and not self._dropped:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._channel.linger()

    async def _receive(self) -> None:
        client, calls, frames = self._client, self._calls, self._frames
        try:
            await self._channel.handshake()
        except TimeoutError:
            self.drop("tls", "its TLS handshake took too long while others waited")
            return
        client.logged_in = client.login.access() is not None  # At once, without authentication.
        while True:
            size, key = await frames.peek()
            while calls and (not calls[-1].overlaps(key) or len(calls) >= self._limits.pipelined):
                self._responded.clear()
                await self._responded.wait()
            reserved = self._admission.admit(size, key)
            try:
                calls.append(await dispatch(client, await frames.read(size, reserved), reserved))
            except BaseException:
                reserved.release()
                raise
            self._admission.requests += 1
            self._called.set()

    async def _respond(self) -> None:
        client, calls = self._client, self._calls
        while True:
            while not calls:
                self._called.clear()
                await self._called.wait()
            chunks = await calls[0].respond()
            await self._frames.write(chunks, self._admission.admit_response())
            self._admission.release_response()
            calls.popleft().reservation.release()
            client.logged_in = client.logged_in or client.login.access() is not None
            self._responded.set()
            if client.closing or client.login.ended:
                self.drain()
