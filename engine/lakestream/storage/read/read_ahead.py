"""Fetches the next row groups in the same request as the one asked for, and keeps their bytes.

Only a reader that goes on from where it stopped gets any. Nothing is evicted while its reader may
still come for it: with more readers than room, the rest read a group at a time.
"""

import asyncio
import time
from collections import OrderedDict
from typing import NamedTuple

from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB

_REQUEST_BYTES = 4 * MIB
ABANDONED_AFTER = 10
_MAX_GROUPS = 32  # In one request.
_GROUP_COST = 1024
_MAX_READERS = 4096

Promise = asyncio.Future[bytes | None]  # None when its request failed.


class _Prefetch(NamedTuple):
    data: Promise
    cost: int
    since: float


class ReadAhead:
    """Holds prefetched row groups, still compressed, up to `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._held: dict[tuple[str, int], _Prefetch] = {}
        self._expected: OrderedDict[tuple[int, int], bool] = OrderedDict()

    def expect(self, log_id: int, offset: int) -> None:
        """Notes that a reader has read up to the offset, and so is likely to go on from there."""
        if len(self._expected) >= _MAX_READERS:
            self._expected.popitem(last=False)
        self._expected[log_id, offset] = True

    def reserve(self, entry: IndexEntry, number: int, start: int) -> list[Promise]:
        """If this read was expected, makes room for later groups. Give each promise a result."""
        key, groups = entry.key, entry.groups
        if not (key and self._expected.pop((entry.log_id, start), False)):
            return []
        self.drop_abandoned()
        promises: list[Promise] = []
        length = groups[number].length
        for following, group in enumerate(groups[number + 1 : number + _MAX_GROUPS], number + 1):
            length, cost = length + group.length, group.length + _GROUP_COST
            if length > _REQUEST_BYTES or cost > self._free or (key, following) in self._held:
                break
            promises.append(asyncio.get_running_loop().create_future())
            self._held[key, following] = _Prefetch(promises[-1], cost, time.monotonic())
            self._free -= cost
        return promises

    async def take(self, key: str, number: int) -> bytes | None:
        prefetch = self._held.pop((key, number), None)
        if prefetch is None:
            return None
        self._free += prefetch.cost
        return await asyncio.shield(prefetch.data)

    def drop_abandoned(self) -> None:
        cutoff = time.monotonic() - ABANDONED_AFTER
        while self._held and self._held[oldest := next(iter(self._held))].since < cutoff:
            self._free += self._held.pop(oldest).cost
