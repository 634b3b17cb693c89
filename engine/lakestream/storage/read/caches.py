"""Caches what was read, within a size limit. Callers that ask for the same thing share one read."""

import asyncio
import heapq
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

import pyarrow as pa
from prometheus_client import Counter

_T = TypeVar("_T")

LOOKUPS = Counter("lakestream_cache_lookups_total", "Cache lookups.", ["cache", "outcome"])


def _size(value: Any) -> int:
    # A slice of a table keeps the whole of its buffers.
    held = value.get_total_buffer_size() if isinstance(value, pa.Table) else value.nbytes
    return 1024 + int(held)


class _Cache(Generic[_T]):
    name: str

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._items: OrderedDict[Any, tuple[_T, int]] = OrderedDict()
        self._reads: dict[Hashable, asyncio.Task[_T]] = {}
        self._unused: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items or key in self._reads

    def discard(self, key: Hashable) -> None:
        self._used -= self._items.pop(key, (None, 0))[1]

    def drop_unused(self) -> None:
        """Drops what nobody has asked for since the last call."""
        for key in self._unused:
            self.discard(key)
        self._unused = set(self._items)

    async def get(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        LOOKUPS.labels(self.name, "hit" if key in self else "miss").inc()
        if key in self._items:
            self._items.move_to_end(key)
            self._unused.discard(key)
            return self._items[key][0]
        if key not in self._reads:
            self._reads[key] = asyncio.create_task(read())
            self._reads[key].add_done_callback(lambda task: self._arrived(key, task))
        return await asyncio.shield(self._reads[key])

    def keep(self, key: Hashable, value: _T) -> None:
        self.discard(key)
        size = _size(value)
        self._items[key] = value, size
        self._used += size
        while self._used > self._capacity:
            self.discard(self._victim())

    def _arrived(self, key: Hashable, task: "asyncio.Task[_T]") -> None:
        del self._reads[key]
        if not task.cancelled() and not task.exception():
            self.keep(key, task.result())

    def _victim(self) -> Hashable:
        return next(iter(self._items))  # type: ignore[no-any-return]


class ReplayCache(_Cache[Any]):
    """Keeps row groups, footers and old WAL ranges. The least recently used goes first."""

    name = "replay"

    def demote(self, key: Hashable) -> None:
        if key in self._items:
            self._items.move_to_end(key, last=False)


class TailCache(_Cache[memoryview]):
    """Keeps the newest WAL objects. The oldest goes first, so lagging readers evict no others."""

    name = "tail"

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._by_age: list[Any] = []
        self._evicted = ""

    def drop_unused(self) -> None:
        super().drop_unused()
        self._by_age = sorted(self._items)

    def admits(self, key: str) -> bool:
        """Whether the object is newer than all that were evicted. Keys sort by time."""
        return key > self._evicted

    def keep(self, key: Hashable, value: memoryview) -> None:
        heapq.heappush(self._by_age, key)
        super().keep(key, value)

    def _victim(self) -> str:
        key: str = heapq.heappop(self._by_age)
        self._evicted = max(self._evicted, key)
        return key
