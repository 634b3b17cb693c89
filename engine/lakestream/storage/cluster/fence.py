"""Lets a recovery stop the processes of a database that it cannot reach.

A process commits and acknowledges appends, and deletes objects, only within `FENCE_TIMEOUT` of
asking for the marker (`cluster.json`) and finding that its database is not behind. A recovery puts
the marker ahead of every database and waits that long. So even a process that was frozen or cut off
stops in time.

An idle process does not ask. A busy one asks in the background, so that no append waits for it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any

from lakestream.api.errors import LakestreamError, StoreUnavailable
from lakestream.api.values import Bytes
from lakestream.objects.store import ObjectStore

# Every release that shares a cluster with this one must agree on it.
FENCE_TIMEOUT: float = 15
_BUSY_SECONDS = 60
_ANSWER_SECONDS = 6
# On Linux, the monotonic clock stands still while the machine is suspended.
_CLOCK = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


def _now() -> float:
    return time.clock_gettime(_CLOCK)


class Fence:
    """Tracks how recently this process has checked the marker."""

    def __init__(self, check_marker: Callable[[], Awaitable[object]]) -> None:
        """`check_marker` reads the marker inside `reading`, and raises unless it is ours."""
        self._check_marker = check_marker
        self._checked_at = self._needed_at = -math.inf
        self._renewing, self._busy = asyncio.Lock(), asyncio.Event()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wraps a check of the marker. If that passes, it counts from when it began."""
        began = _now()
        yield
        self._checked_at = max(self._checked_at, began)

    def prepare(self) -> None:
        """Says that `check` will soon be called."""
        self._needed_at = max(self._needed_at, _now())
        self._busy.set()

    def stay_prepared(self) -> None:
        """Says that `check` may be called at any time, with no upload to hide the wait behind."""
        self._needed_at = math.inf
        self._busy.set()

    async def check(self) -> None:
        """Returns only when no recovery can have begun its work, checking the marker if need be."""
        self.prepare()
        while _now() - self._checked_at >= FENCE_TIMEOUT:
            await self._renew(FENCE_TIMEOUT)

    async def renew_while_busy(self) -> None:
        while True:
            await self._busy.wait()
            with contextlib.suppress(LakestreamError):  # `check` raises it to whoever waits.
                await self._renew(FENCE_TIMEOUT / 3)
            await asyncio.sleep(FENCE_TIMEOUT / 15)
            if _now() - self._needed_at > _BUSY_SECONDS:
                self._busy.clear()

    async def _renew(self, older_than: float) -> None:
        try:
            async with asyncio.timeout(_ANSWER_SECONDS), self._renewing:
                if _now() - self._checked_at >= older_than:
                    await self._check_marker()
        except TimeoutError:
            raise StoreUnavailable(
                "the stores do not answer, so it is not known that they are still paired"
            ) from None


class FencedStore:
    """An object store in which a process that a recovery has fenced off deletes nothing."""

    def __init__(self, store: ObjectStore, fence: Fence) -> None:
        self._store, self._fence = store, fence

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    async def put(self, key: str, data: Bytes) -> None:
        self._fence.prepare()
        await self._store.put(key, data)

    async def delete(self, keys: Sequence[str]) -> None:
        await self._fence.check()
        await self._store.delete(keys)
