"""Length-prefixed frames over a channel, within the memory budgets.

Every byte of a request is charged as it arrives, whatever length it claims. Only the read-ahead
buffer is free.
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
_PIECE_BYTES = MIB
_PIECE_COST = 64  # A peer that sends a byte at a time pays for the objects too.
_PREFIX = struct.Struct(">iH")
_TLS_HELLO = b"\x16\x03"


class Frames:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._buffered = b""
        # The budget of an unfinished transfer, and since when the peer has kept it waiting.
        self._reading: tuple[Budget, float] | None = None
        self._writing: tuple[Budget, float] | None = None
        self.active_at = time.monotonic()

    @property
    def blocked(self) -> bool:
        """Whether the peer has left an answer unread."""
        return self._writing is not None

    def stalled_for(self, now: float) -> float:
        """How long the peer has been holding memory that others are waiting for."""
        transfers = filter(None, (self._reading, self._writing))
        return max((now - since for budget, since in transfers if budget.contended), default=0)

    async def announcement(self) -> tuple[int, int]:
        """The next frame's length and API key."""
        while len(self._buffered) < _PREFIX.size:
            await self._channel.readable()
            self._buffered += self._channel.take(_READ_AHEAD)
        if self._buffered.startswith(_TLS_HELLO):
            raise Malformed("it speaks TLS, and this port does not")
        size, key = _PREFIX.unpack_from(self._buffered)
        if size < 2:
            raise Malformed(f"a frame claims {size} bytes")
        return size, key

    async def read(self, size: int, hold: Reservation) -> memoryview:
        """The frame that was announced."""
        await hold.wait()
        pieces = [self._buffered[4 : 4 + size]]
        self._buffered = self._buffered[4 + size :]
        hold.charge(len(pieces[0]))
        missing = size - len(pieces[0])
        waited = 0.0
        while missing:
            self._reading = hold.budget, (since := time.monotonic() - waited)
            await self._channel.readable()
            self._reading, waited = None, time.monotonic() - since
            await hold.wait()
            if piece := self._channel.take(min(missing, _PIECE_BYTES)):
                pieces.append(piece)
                hold.charge(len(piece) + _PIECE_COST)
                missing -= len(piece)
        self.active_at = time.monotonic()
        return memoryview(b"".join(pieces))

    async def write(self, chunks: deque[Bytes], hold: Reservation, *, may_wait: bool) -> None:
        """`hold` has what the handler reserved for this answer, if anything."""
        self._channel.give(chunks)
        if chunks:
            if not may_wait:
                raise Disconnect("it reads slowly, and the memory for answers is spent")
            hold.resize(sum(map(_pinned, chunks)))
            self._writing = hold.budget, time.monotonic()
            while chunks:
                await self._channel.writable()
                self._channel.give(chunks)
                self.active_at = time.monotonic()
            self._writing = None
        self.active_at = time.monotonic()


def _pinned(chunk: Bytes) -> int:
    """A view keeps its whole buffer alive."""
    return memoryview(chunk.obj).nbytes if isinstance(chunk, memoryview) else len(chunk)
