"""Limits the TLS handshakes under way: in each, any peer can make OpenSSL hold 200 KiB.

Slots go in order of arrival, so when many clients reconnect, all are served. Once peers stall, the
newest goes first, so that the stalling ones form no queue in front of a real client.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_HANDSHAKES = 64
PATIENCE_SECONDS = 2
_NEWEST_FIRST_SECONDS = 10


class Handshakes:
    """The handshake slots that all the ports of a process share."""

    def __init__(self) -> None:
        self._running = 0
        self._newest_first_until = 0.0
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()  # Oldest first.

    @asynccontextmanager
    async def slot(self) -> AsyncIterator[None]:
        """Holds a slot. The block ends with TimeoutError if it lasts long while others wait."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self._waiting:
                self._newest_first_until = loop.time() + _NEWEST_FIRST_SECONDS
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(PATIENCE_SECONDS, check)

        await self._acquire()
        timer = loop.call_later(PATIENCE_SECONDS, check)
        try:
            async with asyncio.timeout(None) as limit:
                yield
        finally:
            timer.cancel()
            self._release()

    async def _acquire(self) -> None:
        if self._running < MAX_HANDSHAKES:
            self._running += 1
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiting[granted] = None
        try:
            await granted
        except asyncio.CancelledError:
            self._waiting.pop(granted, None)
            if not granted.cancelled():
                self._release()
            raise

    def _release(self) -> None:
        newest_first = asyncio.get_running_loop().time() < self._newest_first_until
        while self._waiting:
            granted, _ = self._waiting.popitem(last=newest_first)
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._running -= 1
