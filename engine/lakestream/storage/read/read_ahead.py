"""Row groups that came in one request with an earlier group, kept as stored until they are read.

Only a reader that goes on from where it stopped gets any. Nothing is pushed out while its reader
may still come for it: with more readers than room, the rest read a group at a time.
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


class _Claim(NamedTuple):
    data: Promise
    cost: int
    since: float


class ReadAhead:
    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._claims: dict[tuple[str, int], _Claim] = {}
        self._expected: OrderedDict[tuple[int, int], bool] = OrderedDict()

    def expect(self, log_id: int, offset: int) -> None:
        """A reader has read up to the offset."""
        if len(self._expected) >= _MAX_READERS:
            self._expected.popitem(last=False)
        self._expected[log_id, offset] = True

    def claim(self, entry: IndexEntry, number: int, start: int) -> list[Promise]:
        """Room for the groups after this one, if it was expected. Each must be given a result."""
        key, groups = entry.key, entry.groups
        if not (key and self._expected.pop((entry.log_id, start), False)):
            return []
        self.drop_abandoned()
        claimed: list[Promise] = []
        length = groups[number].length
        for following, group in enumerate(groups[number + 1 : number + _MAX_GROUPS], number + 1):
            length, cost = length + group.length, group.length + _GROUP_COST
            if length > _REQUEST_BYTES or cost > self._room or (key, following) in self._claims:
                break
            claimed.append(asyncio.get_running_loop().create_future())
            self._claims[key, following] = _Claim(claimed[-1], cost, time.monotonic())
            self._room -= cost
        return claimed

    async def take(self, key: str, number: int) -> bytes | None:
        claim = self._claims.pop((key, number), None)
        if claim is None:
            return None
        self._room += claim.cost
        return await asyncio.shield(claim.data)

    def drop_abandoned(self) -> None:
        cutoff = time.monotonic() - ABANDONED_AFTER
        while self._claims and self._claims[oldest := next(iter(self._claims))].since < cutoff:
            self._room += self._claims.pop(oldest).cost
