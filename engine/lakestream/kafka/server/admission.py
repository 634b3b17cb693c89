"""Decides what one connection may take: each request's size limit and budget, and how much time."""

import math
import time

from lakestream.api.units import KIB
from lakestream.kafka.context import Client
from lakestream.kafka.handlers import apis
from lakestream.kafka.limits import BEFORE_LOGIN, ORDINARY, PRODUCE, SMALL_RESPONSE
from lakestream.kafka.server.dispatch import Call
from lakestream.kafka.server.frames import Frames
from lakestream.kafka.server.pressure import DESIGNED_FOR
from lakestream.kafka.wire.errors import Disconnect
from lakestream.net.channel import Channel
from lakestream.runtime.budget import Reservation

_LARGE_REQUEST = 64 * KIB


class Admission:
    """Applies the broker's `Limits` to one connection."""

    def __init__(self, client: Client, channel: Channel, frames: Frames) -> None:
        self._client, self._channel, self._frames = client, channel, frames
        self._broker, self._limits = client.broker, client.broker.limits
        self._opened_at = time.monotonic()
        self._large_buffer: bool | None = None  # Decided at the first large request.
        self.requests = 0

    def admit(self, size: int, key: int) -> Reservation:
        """Returns an empty reservation for a request, or refuses it before any of it is read."""
        request_class = api.request_class if (api := apis.BY_KEY.get(key)) else ORDINARY
        if not self._client.logged_in:
            if self.requests >= self._limits.login_requests:
                raise Disconnect(f"it has not logged in after {self.requests} requests")
            request_class = BEFORE_LOGIN
        if size > (limit := request_class.max_bytes(self._limits)):
            why = f"the limit {request_class.label} is {limit}"
            raise Disconnect(f"it sent a request of {size} bytes; {why}")
        if size > _LARGE_REQUEST and self._large_buffer is None:
            self._choose_receive_buffer(producer=request_class is PRODUCE)
        return Reservation(request_class.budget(self._broker.budgets, size))

    def admit_response(self) -> Reservation | None:
        """Returns the reservation that holds a response for a slow reader, or None if none may."""
        fetch, listing = self._client.fetch_reservation, self._client.listing_reservation
        if fetch.size:
            return fetch
        # Small responses, and those of rebalances, were made without waiting for memory.
        overdrawn = listing.budget.used > self._limits.listing_overdraft
        return None if overdrawn and listing.size <= SMALL_RESPONSE else listing

    def release_response(self) -> None:
        self._client.fetch_reservation.release()
        self._client.listing_reservation.release()

    def close(self) -> None:
        self._broker.large_buffer_connections -= bool(self._large_buffer)
        self.release_response()

    def overdue(self, now: float, oldest: Call | None) -> tuple[str, str] | None:
        """If the connection has passed a time limit, returns the reason and detail to drop it."""
        client, limits, frames = self._client, self._limits, self._frames
        quiet, stalled = now - frames.active_at, frames.stalled_for(now)
        if oldest and not oldest.started:  # A large JoinGroup or Fetch holds memory as it waits.
            held = oldest.reservation
            if held.size > _LARGE_REQUEST and held.budget.contended:
                stalled = max(stalled, quiet)
        if not client.logged_in and now - self._opened_at > limits.login_seconds:
            return "login", f"it has not logged in after {limits.login_seconds:g} s"
        if client.logged_in and client.login.ended:
            return "login", "its user was deleted or has a new password"
        if stalled > limits.stall_seconds:
            return "stalled", "it holds memory for too long while others wait for it"
        if quiet > limits.idle_seconds and (frames.blocked or not oldest):
            return "idle", f"it was idle for {limits.idle_seconds:g} s"
        return None

    def _choose_receive_buffer(self, producer: bool) -> None:
        """Socket buffers count towards the memory limit, so only a few producers' may grow."""
        broker, memory = self._broker, self._limits.process_memory
        slots = self._limits.large_buffer_connections
        slots_here = slots * max(memory / DESIGNED_FOR, 1) if memory else math.inf
        self._large_buffer = producer and broker.large_buffer_connections < slots_here
        broker.large_buffer_connections += self._large_buffer
        if not self._large_buffer:
            self._channel.cap_receive_buffer()
