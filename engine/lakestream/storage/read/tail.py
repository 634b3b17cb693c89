"""Wakes the readers that wait at the end of a log."""

import asyncio
import contextlib
from collections.abc import Mapping

from lakestream.api.errors import LakestreamError
from lakestream.api.logs import LogState
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import running

_POLL_INTERVAL = 0.25
_MAX_REMEMBERED = 100_000


class Tail:
    """Learns of appends from this process's writer, from notifications and, always, by polling."""

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._ends: dict[int, int] = {}
        self._waiters: dict[int, dict[asyncio.Event, int]] = {}
        self._first_wait, self._poll_now = asyncio.Event(), asyncio.Event()

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log grew past its position, or was dropped, within `timeout` seconds."""
        if any(self._ends.get(log_id, 0) > offset for log_id, offset in positions.items()):
            return True
        woken = asyncio.Event()
        for log_id, offset in positions.items():
            self._waiters.setdefault(log_id, {})[woken] = offset
        self._first_wait.set()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await woken.wait()
            return woken.is_set()
        finally:
            for log_id in positions:
                del self._waiters[log_id][woken]
                if not self._waiters[log_id]:
                    del self._waiters[log_id]

    def announce(self, ends: Mapping[int, int]) -> None:
        """Takes the new ends of logs. An empty mapping means that some are unknown, so it polls."""
        if not ends:
            self._poll_now.set()
        if len(self._ends) > _MAX_REMEMBERED:
            self._ends.clear()
        for log_id, end in ends.items():
            self._ends[log_id] = max(end, self._ends.get(log_id, 0))
            self._wake(log_id, end)

    async def follow(self) -> None:
        await self._first_wait.wait()
        listening = []
        if self._metadata.is_postgresql:
            from lakestream.metadata.log.notifications import listen  # It loads psycopg.

            listening.append(listen(self._metadata.url, self.announce))
        async with running(*listening):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_INTERVAL):
                        await self._poll_now.wait()
                self._poll_now.clear()
                with contextlib.suppress(LakestreamError):
                    await self._poll()

    async def _poll(self) -> None:
        if watched := list(self._waiters):
            rows = (await self._metadata.read(logs.load, watched)).values()
            ends = {row.id: row.end_offset for row in rows if row.state < LogState.RETIRED}
            for log_id in watched:
                self._wake(log_id, ends.get(log_id, INT64_MAX))  # A dropped log wakes everyone.

    def _wake(self, log_id: int, end: int) -> None:
        for woken, offset in self._waiters.get(log_id, {}).items():
            if end > offset:
                woken.set()
