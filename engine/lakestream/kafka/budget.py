"""The bytes that all connections together may hold.

A budget is checked before memory is taken and charged with what was really taken. Invariants:

- Waiters are served in order of arrival.
- When it is spent, one hold at a time may overdraw it. Half-read requests can therefore never
  block each other for good, and the total stays below the limit plus two requests.
"""

import asyncio
from collections import deque

from prometheus_client import Gauge

_HELD = Gauge("lakestream_kafka_buffered_bytes", "Bytes held for Kafka clients.", ["budget"])


class Budget:
    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._overdrawn_by: Hold | None = None
        self._waiters: deque[asyncio.Future[None]] = deque()
        _HELD.labels(name).set_function(lambda: self.used)

    @property
    def contended(self) -> bool:
        return bool(self._waiters)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._wake()

    def _admits(self, hold: "Hold") -> bool:
        if self.used < self.limit:
            return True
        if self._overdrawn_by is None:
            self._overdrawn_by = hold
        return self._overdrawn_by is hold

    def _wake(self) -> None:
        has_room = self.used < self.limit or self._overdrawn_by is None
        if has_room and self._waiters and not self._waiters[0].done():
            self._waiters[0].set_result(None)


class Hold:
    """One request's or one answer's share of a budget."""

    __slots__ = ("budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0

    async def room(self) -> None:
        """Returns when more may be taken. Charge it before the next await."""
        budget = self.budget
        waiters = budget._waiters
        if budget._overdrawn_by is self or (not waiters and budget._admits(self)):
            return
        loop = asyncio.get_running_loop()
        turn = loop.create_future()
        waiters.append(turn)
        try:
            await turn
            while not budget._admits(self):
                turn = waiters[0] = loop.create_future()
                await turn
        finally:
            waiters.remove(turn)
            budget._wake()

    def charge(self, size: int) -> None:
        self.size += size
        self.budget.used += size

    def resize(self, size: int) -> None:
        self.charge(size - self.size)
        self.budget._wake()

    def release(self) -> None:
        if self.budget._overdrawn_by is self:
            self.budget._overdrawn_by = None
        self.resize(0)
