"""Knows where logs end, and wakes the readers that wait there.

What it remembers of an end is only a hint, which tells a reader whether to read or to wait. That a
log has not grown is known only from a poll that began after the reader's `Watch` did. One poll
serves every watch, so a reader at the end of its logs runs no SQL of its own.

For a reader of committed records, a log that an open transaction holds ends at its stable offset.
"""

import asyncio
import logging
import math
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from lakestream.api.errors import LakestreamError
from lakestream.api.logs import Bounds, LogState
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.runtime.tasks import running

if TYPE_CHECKING:
    from lakestream.metadata.log.notifications import Notifications

logger = logging.getLogger(__name__)

_POLL_INTERVAL = 0.25
_MAX_REMEMBERED = 100_000

Polled = Mapping[int, tuple[int, int, int]]  # Each live log's start, end and stable offsets.


class Watch:
    """One reader's interest in some logs, for the length of a `with` block."""

    __slots__ = ("_confirmed", "_tail", "_woken", "committed", "log_ids", "polled")

    def __init__(self, tail: "Tail", log_ids: Collection[int], committed: bool) -> None:
        self.log_ids, self.committed = log_ids, committed
        self.polled: Polled | None = None  # From a poll that began after this watch did.
        self._tail = tail
        self._woken: asyncio.Future[bool] | None = None
        self._confirmed: asyncio.Future[Polled] | None = None

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self._tail._unpolled.discard(self)
        self._tail._watches.discard(self)

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log grew past its position, or was dropped, within `timeout` seconds."""
        tail, loop = self._tail, asyncio.get_running_loop()
        ends, waiters = tail._ends_for(self.committed), tail._waiters
        tail._enrol(self)
        if any(ends.get(log_id, 0) > offset for log_id, offset in positions.items()):
            return True
        for log_id, offset in positions.items():
            waiters.setdefault(log_id, {})[self] = offset
        self._woken = loop.create_future()
        timer = loop.call_later(timeout, self.wake, False)
        try:
            return await self._woken
        finally:
            timer.cancel()
            for log_id in positions:
                if len(waiters[log_id]) > 1:
                    del waiters[log_id][self]
                else:
                    del waiters[log_id]

    def wake(self, grown: bool) -> None:
        """Ends the wait, if there is one, with that result."""
        if self._woken and not self._woken.done():
            self._woken.set_result(grown)

    async def confirm(self) -> Polled:
        """Returns `polled`. If there is none yet, it asks for a poll and raises its failure."""
        if self.polled is not None:
            return self.polled
        self._tail._enrol(self)
        if self in self._tail._unpolled:  # Otherwise the poll under way covers it.
            self._tail._poll_wanted.set()
        self._confirmed = asyncio.get_running_loop().create_future()
        return await self._confirmed

    def _settle(self, outcome: Polled | Exception) -> None:
        waiting = self._confirmed if self._confirmed and not self._confirmed.done() else None
        if not isinstance(outcome, Exception):
            self.polled = outcome
            if waiting:
                waiting.set_result(outcome)
        elif waiting:
            waiting.set_exception(outcome)


class Tail:
    """Learns of appends from this process's writer, from notifications and, always, by polling."""

    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata
        self._ends: dict[int, int] = {}
        self._held: dict[int, int] = {}  # The stable offsets that are thought to be below the ends.
        self._released: dict[int, int] = {}  # Stable offsets announced since the last poll began.
        self._learnt_in_poll: dict[int, int] | None = None
        self._waiters: dict[int, dict[Watch, int]] = {}
        self._watches: set[Watch] = set()
        self._unpolled: set[Watch] = set()  # Those that no poll has covered, or is covering.
        self._first_watch, self._poll_wanted = asyncio.Event(), asyncio.Event()
        self._full_poll_at = -math.inf
        self._notifications: Notifications | None = None
        if metadata.is_postgresql:
            from lakestream.metadata.log import notifications  # It loads psycopg.

            self._notifications = notifications.Notifications(metadata, self._hear, self._release)

    def watch(self, log_ids: Collection[int], committed: bool = False) -> Watch:
        return Watch(self, log_ids, committed)

    async def wait(self, positions: Mapping[int, int], timeout: float) -> bool:
        """Whether a log's stable offset passed its position, or it was dropped, in that time."""
        with self.watch(positions, committed=True) as watch:
            return await watch.wait(positions, timeout)

    def not_at_end(self, positions: Mapping[int, int], committed: bool = False) -> set[int]:
        """The logs that are not thought to end at their positions."""
        ends = self._ends_for(committed)
        return {log_id for log_id, offset in positions.items() if ends.get(log_id) != offset}

    def announce(self, ends: Mapping[int, int]) -> None:
        """Takes the ends that this process has committed, for its own readers and for others'."""
        self.learn(ends)
        if self._notifications:
            self._notifications.publish(ends)

    def announce_stable(self, offsets: Mapping[int, int]) -> None:
        """Takes the stable offsets that this process has moved by ending a transaction."""
        self._release(offsets)
        if offsets and self._notifications:
            self._notifications.publish(offsets, stable=True)

    def hold(self, log_id: int, offset: int) -> None:
        """Takes an offset at which an open transaction was seen, unless that has ended since."""
        if offset >= self._released.get(log_id, 0):
            self._held.setdefault(log_id, offset)

    def learn_stable(self, bounds: Mapping[int, Bounds]) -> None:
        """Takes what a read of committed records has found."""
        for log_id, log in bounds.items():
            if log.stable < log.end or log_id in self._held:
                self._learn_stable(log_id, log.stable, log.end)

    def learn(self, ends: Mapping[int, int]) -> None:
        """Takes offsets that logs are known to have reached."""
        self._make_room()
        for log_id, end in ends.items():
            if end > self._ends.get(log_id, -1):
                self._ends[log_id] = end
                if self._learnt_in_poll is not None:
                    self._learnt_in_poll[log_id] = end
                self._wake(log_id, end)

    async def follow(self) -> None:
        notifications = self._notifications
        async with running(*([notifications.send()] if notifications else [])):
            await self._first_watch.wait()
            async with running(*([notifications.listen()] if notifications else [])):
                await self._keep_polling()

    def _ends_for(self, committed: bool) -> Mapping[int, int]:
        return ChainMap(self._held, self._ends) if committed and self._held else self._ends

    def _learn_stable(self, log_id: int, stable: int, end: int) -> None:
        held = self._held.get(log_id, stable)
        # A hold beyond the end is newer than these bounds, and one below it that is too high is
        # that of a later transaction than the first.
        if (moved := held < stable) or stable < held < end:
            del self._held[log_id]
        if stable < end:
            self.hold(log_id, stable)
        if moved:
            self._wake(log_id, max(end, self._ends.get(log_id, 0)))

    def _release(self, offsets: Mapping[int, int]) -> None:
        """Another transaction may hold such a log further on. The readers that wake find out."""
        self.learn(offsets)
        for log_id, stable in offsets.items():
            self._released[log_id] = max(stable, self._released.get(log_id, 0))
            if self._held.get(log_id, stable) < stable:
                del self._held[log_id]
                self._wake(log_id, self._ends[log_id])

    def _enrol(self, watch: Watch) -> None:
        if watch not in self._watches:
            self._watches.add(watch)
            self._unpolled.add(watch)
            self._first_watch.set()

    def _hear(self, ends: Mapping[int, int]) -> None:
        if ends:
            self.learn(ends)
        else:
            self._full_poll_at = -math.inf
            self._poll_wanted.set()

    async def _keep_polling(self) -> None:
        """Polls for all watches at intervals. In between, on request, for those that lack one."""
        loop = asyncio.get_running_loop()
        while True:
            if (left := self._full_poll_at - loop.time()) > 0:
                try:
                    async with asyncio.timeout(left):
                        await self._poll_wanted.wait()
                except TimeoutError:
                    self._full_poll_at = -math.inf
            self._poll_wanted.clear()
            watches, self._unpolled = self._unpolled, set()
            if self._full_poll_at <= loop.time():
                self._full_poll_at, watches = math.inf, set(self._watches)
            if watches:
                await self._poll(watches)
            # From the poll's end, so that slow polls do not run back to back.
            self._full_poll_at = min(self._full_poll_at, loop.time() + _POLL_INTERVAL)

    async def _poll(self, watches: set[Watch]) -> None:
        log_ids = set[int]().union(*(watch.log_ids for watch in watches))
        learnt = self._learnt_in_poll = {}
        self._released.clear()
        try:
            rows = await self._metadata.read(logs.load_offsets, log_ids)
        except Exception as error:
            if not isinstance(error, LakestreamError):
                logger.exception("Cannot poll the ends of logs")
            # Those that came meanwhile fail too, or each would sit through a second timeout.
            self._unpolled = {watch for watch in self._watches if watch.polled is None}
            for watch in self._unpolled:
                watch._settle(error)
            return
        finally:
            self._learnt_in_poll = None
        polled = self._take(log_ids, rows, learnt)
        for watch in watches:
            watch._settle(polled)

    def _take(
        self, log_ids: set[int], rows: Iterable[logs.LogOffsets], learnt: Mapping[int, int]
    ) -> Polled:
        """Replaces the hints that are older than the poll, so that a wrong one does not last."""
        self._make_room()
        retired, ends, held = int(LogState.RETIRED), self._ends, self._held
        polled = {
            row.id: (
                row.start_offset,
                row.end_offset,
                row.end_offset if row.open_offset == INT64_MAX else row.bounds.stable,
            )
            for row in rows
            if row.state < retired
        }
        for log_id, (_, end, stable) in polled.items():
            if stable < end or log_id in held:
                self._learn_stable(log_id, stable, end)
            if end != ends.get(log_id):
                ends[log_id] = max(end, learnt.get(log_id, 0))
                self._wake(log_id, end)
        for log_id in log_ids.difference(polled):
            ends.pop(log_id, None)
            held.pop(log_id, None)
            self._wake(log_id, INT64_MAX)  # A dropped log wakes everyone.
        return polled

    def _make_room(self) -> None:
        if len(self._ends) > _MAX_REMEMBERED:
            for hints in (self._ends, self._held, self._released):
                hints.clear()

    def _wake(self, log_id: int, end: int) -> None:
        for watch, offset in self._waiters.get(log_id, {}).items():
            if end > offset and not (watch.committed and self._held.get(log_id, end) <= offset):
                watch.wake(True)
