"""One client connection: requests in, answers out, in the same order.

Invariants:

- Pipelined requests take effect in the order they arrived, and overlap while they wait. Any other
  request starts after all earlier ones are answered, and ends before a later one is read.
- A request stays charged to its budget until nothing holds its bytes, even after the client left.
- Whatever goes wrong here closes this connection and no other.
"""

import asyncio
import contextlib
import logging
import math
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import Counter, Histogram

from lakestream.api.errors import MustStop, StoreUnavailable
from lakestream.api.units import KIB
from lakestream.api.values import Bytes
from lakestream.kafka.context import Context
from lakestream.kafka.handlers import apis
from lakestream.kafka.handlers.spec import ApiSpec
from lakestream.kafka.limits import SMALL_ANSWER, SMALL_REQUEST
from lakestream.kafka.server.frames import Frames
from lakestream.kafka.server.pressure import DESIGNED_FOR
from lakestream.kafka.wire import codec
from lakestream.kafka.wire.codec import Header, Malformed, Message
from lakestream.kafka.wire.errors import Disconnect
from lakestream.net.channel import Channel
from lakestream.runtime.budget import Budget, Reservation
from lakestream.runtime.logging import warn_rate_limited

log = logging.getLogger(__name__)

# What Python spends on a request, and on each of its elements with its part of the answer.
_REQUEST_COST = 2 * KIB
_ELEMENT_COST = 384
_LARGE_REQUEST = 64 * KIB
_CLIENT_ID_BYTES = KIB  # It stays with the connection, where no budget counts it.
# How long a peer that is leaving is waited for.
_PARTING_SECONDS = 2

_SECONDS = Histogram(
    "lakestream_kafka_request_duration_seconds",
    "Time from a Kafka request's last byte to its answer.",
    ["api"],
    buckets=(0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)
_SECONDS_BY_KEY = {key: _SECONDS.labels(api.name) for key, api in apis.BY_KEY.items()}
_DROPPED = Counter(
    "lakestream_kafka_dropped_connections_total", "Connections the broker closed.", ["reason"]
)


def report_drop(client_host: str, reason: str, detail: str) -> None:
    _DROPPED.labels(reason).inc()
    if reason != "idle":
        warn_rate_limited(log, reason, "Closed the Kafka connection of %s: %s", client_host, detail)


@dataclass(slots=True)
class _Call:
    hold: Reservation
    answer: Callable[[], Awaitable[deque[Bytes]]]
    started: asyncio.Future[Any] | None = None  # Set when it is pipelined.


class Connection:
    def __init__(self, channel: Channel, context: Context) -> None:
        self._context = context
        self._channel = channel
        self._frames = Frames(channel)
        self._limits = context.broker.limits
        self._calls: deque[_Call] = deque()
        self._called = asyncio.Event()
        self._answered = asyncio.Event()
        self._ended = asyncio.Event()
        self._dropped = False
        self._opened_at = time.monotonic()
        self._secured = False
        self._requests = 0
        self._logged_in = False
        self._wide: bool | None = None  # Decided at its first large request.

    @property
    def ended(self) -> bool:
        return self._ended.is_set()

    @property
    def activity(self) -> tuple[bool, float]:
        """Lowest for the most idle. One that waits for an answer, as in a rebalance, is not."""
        return bool(self._calls) and not self._frames.blocked, self._frames.active_at

    @property
    def awaits_login(self) -> bool:
        """Whether the peer has yet to send a request, or to log in."""
        return not self.ended and not (self._requests and self._logged_in)

    async def serve(self) -> None:
        receiver, responder = (self._start(work) for work in (self._receive, self._respond))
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
            self._context.broker.large_buffer_connections -= bool(self._wide)
            self._release_answer()
            for call in self._calls:
                if call.started:
                    call.started.add_done_callback(lambda _, hold=call.hold: hold.release())  # type: ignore[misc]
                else:
                    call.hold.release()
            self._calls.clear()  # They refer back to this connection, and hold whole requests.

    def drain(self) -> None:
        """Takes no further request, answers those it has, and closes."""
        self._context.closing = True
        self._ended.set()

    def drop(self, reason: str, detail: str) -> None:
        """Closes without answering."""
        if not self._dropped:
            report_drop(self._context.client_host, reason, detail)
        self._abandon()

    def check(self, now: float) -> None:
        """Enforces the time limits. The server calls it every second."""
        limits, frames = self._limits, self._frames
        if not (self._logged_in and self._secured) and now - self._opened_at > limits.login_seconds:
            self.drop("login", f"it has not logged in after {limits.login_seconds:g} s")
        elif self._logged_in and self._context.login.ended:
            self.drop("login", "its user was deleted or has a new password")
        elif max(frames.stalled_for(now), self._parked_for(now)) > limits.stall_seconds:
            self.drop("stalled", "it holds memory for too long while others wait for it")
        elif now - frames.active_at > limits.idle_seconds and (frames.blocked or not self._calls):
            self.drop("idle", f"it was idle for {limits.idle_seconds:g} s")
        elif self._calls and not self._calls[0].started and self._channel.was_reset():
            self._abandon()  # Nothing is read while a request waits, so nothing else would notice.

    def _parked_for(self, now: float) -> float:
        """How long a large JoinGroup or Fetch has been waiting on memory that others need."""
        if not self._calls or self._calls[0].started:
            return 0
        hold = self._calls[0].hold
        in_the_way = hold.size > _LARGE_REQUEST and hold.budget.contended
        return now - self._frames.active_at if in_the_way else 0

    def _abandon(self) -> None:
        self._dropped = True
        self._answered.set()
        self._ended.set()

    def _start(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def guarded() -> None:
            try:
                await work()
            except EOFError:
                pass
            except Malformed as error:
                report_drop(self._context.client_host, "malformed", str(error))
            except (Disconnect, MustStop, StoreUnavailable) as error:
                report_drop(self._context.client_host, "refused", str(error))
            except ssl.SSLEOFError:
                self._abandon()
            except ssl.SSLError as error:
                self.drop("tls", f"TLS failed with {error.reason}")
            except OSError:
                self._abandon()
            except Exception:
                log.exception("A Kafka request from %s failed", self._context.client_host)
                _DROPPED.labels("error").inc()
            finally:
                self._answered.set()
                self._ended.set()

        return asyncio.create_task(guarded())

    async def _wind_down(self, responder: asyncio.Task[None]) -> None:
        closing = self._context.closing
        async with asyncio.timeout(self._limits.drain_seconds if closing else _PARTING_SECONDS):
            while self._calls and not responder.done() and not self._dropped:
                self._answered.clear()
                await self._answered.wait()
        if closing and not self._dropped:
            async with asyncio.timeout(_PARTING_SECONDS):
                await self._channel.linger()

    async def _receive(self) -> None:
        login, calls = self._context.login, self._calls
        try:
            await self._channel.handshake()
        except TimeoutError:
            self.drop("tls", "its TLS handshake took too long while others waited")
            return
        self._secured = True
        self._logged_in = login.access() is not None
        while True:
            size, key = await self._frames.announcement()
            while calls and (not calls[-1].started or len(calls) >= self._limits.pipelined):
                self._answered.clear()
                await self._answered.wait()
            hold = Reservation(self._budget_for(size, key))
            if size > _LARGE_REQUEST and self._wide is None:
                self._choose_receive_buffer(key)
            try:
                calls.append(await self._call(await self._frames.read(size, hold), hold))
            except BaseException:
                hold.release()
                raise
            self._requests += 1
            self._called.set()

    def _choose_receive_buffer(self, key: int) -> None:
        broker, memory = self._context.broker, self._limits.process_memory
        slots = (
            self._limits.large_buffer_connections * max(memory / DESIGNED_FOR, 1)
            if memory
            else math.inf
        )
        self._wide = key == apis.PRODUCE.key and broker.large_buffer_connections < slots
        broker.large_buffer_connections += self._wide
        if not self._wide:
            self._channel.cap_receive_buffer()

    def _budget_for(self, size: int, key: int) -> Budget:
        """Refuses a frame that is too large, before any of it is read."""
        broker, limits = self._context.broker, self._limits
        if not self._logged_in:
            if self._requests >= limits.login_requests:
                raise Disconnect(f"it has not logged in after {self._requests} requests")
            what, limit, budget = "before login", limits.login_request_bytes, broker.login_budget
        elif key == apis.PRODUCE.key:
            what, limit, budget = "for Produce", limits.produce_request_bytes, broker.produce_budget
        else:
            what, limit = "for this API", limits.other_request_bytes
            budget = broker.request_budget if size > SMALL_REQUEST else broker.small_request_budget
        if size > limit:
            raise Disconnect(f"it sent a request of {size} bytes; the limit {what} is {limit}")
        return budget

    async def _call(self, frame: memoryview, hold: Reservation) -> _Call:
        context = self._context
        if context.login.expects_token:
            return _Call(hold, partial(self._exchange, bytes(frame)))
        header = codec.read_header(frame)
        api = apis.BY_KEY.get(header.key)
        if api is None:
            raise Disconnect(f"it sent API key {header.key}, which is not supported")
        if context.login.ended or not (self._logged_in or api.before_login):
            raise Disconnect(f"it sent {api.name} without being logged in")
        if not api.min_version <= header.version <= api.max_version:
            if api is not apis.API_VERSIONS:
                raise Disconnect(f"it sent {api.name} v{header.version}, which is not supported")
            api, header, request = apis.NEWER_API_VERSIONS, header._replace(version=0), None
        else:
            request, elements = codec.decode(
                f"{api.name}Request", header.version, frame, header.end
            )
            # A login has no arrays: its elements are tagged fields, which are not kept.
            hold.charge(_REQUEST_COST + (0 if api.before_login else elements * _ELEMENT_COST))
        context.client_id = header.client_id[:_CLIENT_ID_BYTES].decode(errors="replace")
        received_at = self._frames.active_at
        if not api.pipelined:
            return _Call(hold, partial(self._answer, api, header, request, received_at))
        started: Any = await api.handler(context, request, header.version)
        return _Call(hold, partial(self._answer, api, header, started, received_at), started)

    async def _answer(
        self, api: ApiSpec, header: Header, subject: Message, received_at: float
    ) -> deque[Bytes]:
        """`subject` is the request or, for a pipelined API, the future of its reply."""
        reply: Any
        if not api.pipelined:
            reply = await api.handler(self._context, subject, header.version)
        else:
            reply = subject.result() if subject.done() else await asyncio.shield(subject)
        _SECONDS_BY_KEY[header.key].observe(time.monotonic() - received_at)
        if reply is None:
            return deque()
        return deque(codec.encode_response(api.name, header.version, header.correlation_id, reply))

    async def _exchange(self, token: bytes) -> deque[Bytes]:
        """After SaslHandshake v0, tokens travel in bare frames."""
        answer = await self._context.login.exchange(token)
        if answer is None:
            raise Disconnect("its login failed")
        return deque([len(answer).to_bytes(4) + answer])

    def _release_answer(self) -> None:
        self._context.answer_hold.release()
        self._context.listing_hold.release()

    async def _respond(self) -> None:
        context, calls = self._context, self._calls
        while True:
            while not calls:
                self._called.clear()
                await self._called.wait()
            chunks = await calls[0].answer()
            hold = context.answer_hold if context.answer_hold.size else context.listing_hold
            # Small answers and those of rebalances are made without waiting for memory.
            reserved = hold is context.answer_hold or hold.size > SMALL_ANSWER
            may_wait = reserved or hold.budget.used <= self._limits.overspent
            await self._frames.write(chunks, hold, may_wait=may_wait)
            self._release_answer()
            calls.popleft().hold.release()
            self._logged_in = self._logged_in or context.login.access() is not None
            self._answered.set()
            if context.closing or context.login.ended:
                self.drain()
