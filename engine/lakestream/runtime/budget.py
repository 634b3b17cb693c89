"""Limits the bytes that work under way may hold. Work that does not fit waits in a queue.

Waiters are served in the order in which they began to take memory, so requests that are half read
finish before new ones start. There are two ways to wait:

- Work that knows its size waits until the whole of it fits, or until it is alone.
- Work that learns its size as it goes takes a `Reservation`, and waits while the budget is spent.
  One reservation at a time may then overdraw it. Half-read requests can therefore never block each
  other for good, and the total stays below the limit plus two requests.
"""

import asyncio
import bisect
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class _Waiter:
    ticket: int
    woken: "asyncio.Future[None] | None" = None


class Budget:
    """Counts the bytes in use, and queues those who want more."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._overdrawn_by: Reservation | None = None
        self._waiters: list[_Waiter] = []
        self._tickets = itertools.count()

    @property
    def contended(self) -> bool:
        return bool(self._waiters)

    def set_limit(self, limit: int) -> None:
        self.limit = limit
        self._wake()

    def has_room(self, size: int) -> bool:
        """Whether `wait_for` would return at once."""
        return not self._waiters and self._fits(size)

    async def wait_for(self, size: int) -> None:
        """Returns when that many bytes may be taken. Charge them before the next await."""
        if not self.has_room(size):
            await self._queue(next(self._tickets), lambda: self._fits(size))

    @contextlib.asynccontextmanager
    async def holding(self, size: int) -> AsyncIterator[None]:
        """Waits for that many bytes, and holds them for the block."""
        await self.wait_for(size)
        self.charge(size)
        try:
            yield
        finally:
            self.refund(size)

    def charge(self, size: int) -> None:
        self.used += size

    def refund(self, size: int) -> None:
        self.used -= size
        if self._waiters:
            self._wake()

    def _fits(self, size: int) -> bool:
        return not self.used or self.used + size <= self.limit

    def _admits(self, reservation: "Reservation") -> bool:
        if self.used < self.limit:
            return True
        if self._overdrawn_by is None:
            self._overdrawn_by = reservation
        return self._overdrawn_by is reservation

    async def _queue(self, ticket: int, admitted: Callable[[], bool]) -> None:
        waiter = _Waiter(ticket)
        bisect.insort(self._waiters, waiter, key=lambda waiter: waiter.ticket)
        try:
            while not (self._waiters[0] is waiter and admitted()):
                waiter.woken = asyncio.get_running_loop().create_future()
                await waiter.woken
        finally:
            self._waiters.remove(waiter)
            self._wake()

    def _wake(self) -> None:
        """Lets the first waiter try again, unless the budget is spent and already overdrawn."""
        may_go_on = self.used < self.limit or self._overdrawn_by is None
        woken = self._waiters[0].woken if may_go_on and self._waiters else None
        if woken and not woken.done():
            woken.set_result(None)


class Reservation:
    """One request's or one response's share of a budget, which grows as its bytes arrive."""

    __slots__ = ("_ticket", "budget", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = self._ticket = 0

    async def wait(self) -> None:
        """Returns when more may be taken. Charge it before the next await."""
        budget = self.budget
        if not self.size:
            self._ticket = next(budget._tickets)
        if budget._overdrawn_by is self or (not budget._waiters and budget._admits(self)):
            return
        await budget._queue(self._ticket, lambda: budget._admits(self))

    def charge(self, size: int) -> None:
        self.size += size
        self.budget.used += size

    def resize(self, size: int) -> None:
        self.charge(size - self.size)
        self.budget._wake()

    def release(self) -> None:
        if self.budget._overdrawn_by is self:
            self.budget._overdrawn_by = None
        elif not self.size:
            return  # Every response releases reservations that it never used.
        self.budget.refund(self.size)
        self.size = 0
