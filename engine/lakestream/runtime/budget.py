"""The bytes that all connections together may hold.

A budget is checked before memory is taken and charged with what was really taken. Invariants:

- Waiters are served in the order in which they began to take memory, so requests that are half
  read finish before new ones start.
- When it is spent, one hold at a time may overdraw it. Half-read requests can therefore never
  block each other for good, and the total stays below the limit plus two requests.
"""

import asyncio
import bisect
import itertools

from prometheus_client import Gauge

_HELD = Gauge("lakestream_kafka_buffered_bytes", "Bytes held for Kafka clients.", ["budget"])


class Budget:
    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._overdrawn_by: Hold | None = None
        self._waiters: list[Hold] = []
        self._tickets = itertools.count()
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
        turn = self._waiters[0]._turn if has_room and self._waiters else None
        if turn and not turn.done():
            turn.set_result(None)


class Hold:
    """One request's or one answer's share of a budget."""

    __slots__ = ("_ticket", "_turn", "budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = self._ticket = 0
        self._turn: asyncio.Future[None] | None = None

    async def room(self) -> None:
        """Returns when more may be taken. Charge it before the next await."""
        budget = self.budget
        waiters = budget._waiters
        if not self.size:
            self._ticket = next(budget._tickets)
        if budget._overdrawn_by is self or (not waiters and budget._admits(self)):
            return
        bisect.insort(waiters, self, key=lambda hold: hold._ticket)
        try:
            while not (waiters[0] is self and budget._admits(self)):
                self._turn = asyncio.get_running_loop().create_future()
                await self._turn
        finally:
            waiters.remove(self)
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
