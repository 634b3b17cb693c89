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


class SharedReads(Generic[_T]):
    """The reads in flight. One goes on when its callers are cancelled, as others may join it."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[_T]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def join(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(read())
            self._tasks[key].add_done_callback(lambda _: self._ended(key))
        return await asyncio.shield(self._tasks[key])

    def _ended(self, key: Hashable) -> None:
        if not (task := self._tasks.pop(key)).cancelled():
            task.exception()  # Its callers may all be gone, and asyncio would log it.


class _Cache(Generic[_T]):
    name: str

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used = capacity, 0
        self._items: OrderedDict[Any, tuple[_T, int]] = OrderedDict()
        self._reads = SharedReads[_T]()
        self._hits, self._misses = (LOOKUPS.labels(self.name, each) for each in ("hit", "miss"))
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

    def find(self, key: Hashable) -> _T | None:
        """Returns what is kept under the key, and counts that as a use."""
        if key not in self._items:
            self._misses.inc()
            return None
        self._hits.inc()
        self._items.move_to_end(key)
        self._unused.discard(key)
        return self._items[key][0]

    async def get(self, key: Hashable, read: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        if key in self._reads:
            self._hits.inc()
        elif (found := self.find(key)) is not None:
            return found

        async def read_and_keep() -> _T:
            self.keep(key, value := await read())
            return value

        return await self._reads.join(key, read_and_keep)

    def keep(self, key: Hashable, value: _T) -> None:
        self.discard(key)
        size = _size(value)
        self._items[key] = value, size
        self._used += size
        while self._used > self._capacity:
            self.discard(self._victim())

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
