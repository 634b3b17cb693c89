"""Turns at the TLS handshake, during which a stranger can make OpenSSL hold 200 KiB.

Turns go in order of arrival, so a crowd that reconnects is served to the last. Once peers stall,
the newest goes first, so that they form no queue in front of a client.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

MAX_HANDSHAKES = 64
PATIENCE_SECONDS = 2
_WARY_SECONDS = 10


class Handshakes:
    def __init__(self) -> None:
        self._running = 0
        self._wary_until = 0.0
        self._waiting: OrderedDict[asyncio.Future[None], None] = OrderedDict()  # Oldest first.

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Ends the block with TimeoutError when it has lasted long and others wait."""
        loop = asyncio.get_running_loop()

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if self._waiting:
                self._wary_until = loop.time() + _WARY_SECONDS
                limit.reschedule(loop.time())
            else:
                timer = loop.call_later(PATIENCE_SECONDS, check)

        await self._take()
        timer = loop.call_later(PATIENCE_SECONDS, check)
        try:
            async with asyncio.timeout(None) as limit:
                yield
        finally:
            timer.cancel()
            self._pass_on()

    async def _take(self) -> None:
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
                self._pass_on()
            raise

    def _pass_on(self) -> None:
        is_wary = asyncio.get_running_loop().time() < self._wary_until
        while self._waiting:
            granted, _ = self._waiting.popitem(last=is_wary)
            if not granted.cancelled():
                granted.set_result(None)
                return
        self._running -= 1
