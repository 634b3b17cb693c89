"""Reads and writes length-prefixed frames on a channel, within the memory budgets.

A request is charged for the bytes that have arrived, whatever length it announces. Only the
read-ahead buffer is not charged.
"""

import struct
import time
from collections import deque

from lakestream.api.units import KIB, MIB
from lakestream.api.values import Bytes
from lakestream.kafka.wire.codec import Malformed
from lakestream.kafka.wire.errors import Disconnect
from lakestream.net.channel import Channel
from lakestream.runtime.budget import Budget, Reservation

_READ_AHEAD = 8 * KIB
_CHUNK_BYTES = MIB
_CHUNK_COST = 64  # A peer that sends a byte at a time pays for the objects too.
_PREFIX = struct.Struct(">iH")
_TLS_HELLO = b"\x16\x03"


class Frames:
    """One connection's frames. It also times how long the peer keeps a transfer waiting."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffered = b""
        # The budget of an unfinished transfer, and since when the peer has kept it waiting.
        self._reading: tuple[Budget, float] | None = None
        self._writing: tuple[Budget, float] | None = None
        self.active_at = time.monotonic()

    @property
    def blocked(self) -> bool:
        """Whether the peer has left a response unread."""
        return self._writing is not None

    def stalled_for(self, now: float) -> float:
        """Says how long the peer has been holding memory that others are waiting for."""
        transfers = filter(None, (self._reading, self._writing))
        return max((now - since for budget, since in transfers if budget.contended), default=0)

    async def peek(self) -> tuple[int, int]:
        """Returns the next frame's length and API key."""
        while len(self._buffered) < _PREFIX.size:
            await self._channel.readable()
            self._buffered += self._channel.receive(_READ_AHEAD)
        if self._buffered.startswith(_TLS_HELLO):
            raise Malformed("it speaks TLS, and this port does not")
        size, key = _PREFIX.unpack_from(self._buffered)
        if size < 2:
            raise Malformed(f"a frame claims {size} bytes")
        return size, key

    async def read(self, size: int, reservation: Reservation) -> memoryview:
        """Reads the frame that `peek` saw, and charges it to the reservation."""
        await reservation.wait()
        chunks = [self._buffered[4 : 4 + size]]
        self._buffered = self._buffered[4 + size :]
        reservation.charge(len(chunks[0]))
        missing = size - len(chunks[0])
        waited = 0.0
        while missing:
            self._reading = reservation.budget, (since := time.monotonic() - waited)
            await self._channel.readable()
            self._reading, waited = None, time.monotonic() - since
            await reservation.wait()
            if chunk := self._channel.receive(min(missing, _CHUNK_BYTES)):
                chunks.append(chunk)
                reservation.charge(len(chunk) + _CHUNK_COST)
                missing -= len(chunk)
        self.active_at = time.monotonic()
        return memoryview(b"".join(chunks))

    async def write(self, chunks: deque[Bytes], reservation: Reservation | None) -> None:
        """Sends a response. What the socket does not take at once needs a reservation to wait."""
        self._channel.send(chunks)
        if chunks:
            if reservation is None:
                raise Disconnect("it reads slowly, and the memory for answers is spent")
            reservation.resize(sum(map(_pinned, chunks)))
            self._writing = reservation.budget, time.monotonic()
            while chunks:
                await self._channel.writable()
                self._channel.send(chunks)
                self.active_at = time.monotonic()
            self._writing = None
        self.active_at = time.monotonic()


def _pinned(chunk: Bytes) -> int:
    """Counts the bytes that a chunk keeps alive: for a view, its whole buffer."""
    return memoryview(chunk.obj).nbytes if isinstance(chunk, memoryview) else len(chunk)
