"""Slows down repeated failures to log in.

The attempts from one address on one user name run one at a time. After a few failures each waits
first, whether its password is right or wrong, so a guesser learns nothing sooner by opening more
connections or by hanging up. Other names and addresses are not held up, so a client with a stale
password behind a shared address locks nobody else out. An address that fails on many names also
waits before it is told of each failure.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from cachetools import LRUCache

from lakestream.runtime.backoff import Backoff

FREE_FAILURES = 3
FREE_FAILURES_OF_ADDRESS = 20
FIRST_DELAY = 0.1
MAX_DELAY = 3.0
MAX_WAIT = 10.0
FORGET_AFTER = 300.0
MAX_TRACKED = 10_000

T = TypeVar("T")


class TooManyAttempts(Exception):
    """The attempt was not checked, because it would have had to wait longer than `MAX_WAIT`."""


@dataclass
class _History:
    failures: int = 0
    failed_at: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def fail(self, now: float) -> None:
        self.failures = self.failures + 1 if now - self.failed_at < FORGET_AFTER else 1
        self.failed_at = now

    def delay(self, free: int) -> float:
        if self.failures < free:
            return 0.0
        return Backoff(FIRST_DELAY, cap=MAX_DELAY, jitter=0).delay(self.failures - free + 1)


class LoginBackoff:
    """Remembers recent failures by address and user name, and delays attempts accordingly."""

    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], Awaitable[None]] = asyncio.sleep,
    ) -> None:
        self._clock, self._sleep = clock, sleep
        self._histories: LRUCache[tuple[str, int | None], _History] = LRUCache(MAX_TRACKED)

    async def attempt(
        self, address: str, username: str, check: Callable[[], Awaitable[T | None]]
    ) -> T | None:
        """Runs `check` after any delay that is due. A result of None is a failure."""
        arrived_at = self._clock()
        history = self._histories.setdefault((address, hash(username)), _History())
        async with history.lock:
            wait = history.failed_at + history.delay(FREE_FAILURES) - self._clock()
            if wait > 0:
                if self._clock() + wait - arrived_at > MAX_WAIT:
                    raise TooManyAttempts
                await self._sleep(wait)
            result = None
            try:
                result = await check()
            finally:
                if result is None:  # Hanging up counts too, or a guesser would not wait for a no.
                    history.fail(self._clock())
            if result is not None:
                return result
        of_address = self._histories.setdefault((address, None), _History())
        of_address.fail(self._clock())
        if delay := of_address.delay(FREE_FAILURES_OF_ADDRESS):
            await self._sleep(delay)
        return None
