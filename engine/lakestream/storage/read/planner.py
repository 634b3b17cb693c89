"""Chooses the read units that fill a fetch. No I/O.

Logs take their fill in turn, except those that must be read from WAL objects. Such an object holds
a little of many logs, so these go through the objects together, oldest first.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from lakestream.api.logs import IndexEntry, PartitionRead, Tier
from lakestream.api.units import MIB
from lakestream.metadata.log.locate import Located
from lakestream.storage.read.loader import ReadUnit, units_of

# A unit is loaded whole, however little of it a fetch takes.
_SPARE_BYTES = 4 * MIB
MAX_OBJECTS = 128  # WAL objects that one plan reads from the store.
_AT_ONCE = -1  # Sorts before every append time.


def size_from(unit: ReadUnit, offset: int, shrink: int = 1) -> int:
    """About the bytes of a unit from the offset on. A row group is sent `shrink` times smaller."""
    size = unit.plain_size // shrink if unit.entry.groups else unit.plain_size
    if offset <= unit.start:
        return size
    return size * max(unit.end - offset, 0) // (unit.end - unit.start)


def plan_log(entries: list[IndexEntry], offset: int, room: int, shrink: int = 1) -> list[ReadUnit]:
    """Chooses the units that fill `room`, at least one. Later row groups must fit whole."""
    plan: list[ReadUnit] = []
    for unit in units_of(entries, offset):
        size = size_from(unit, offset, shrink)
        if plan and (size if unit.entry.groups else 1) > room:
            break
        plan.append(unit)
        room -= size
    return plan


def plan_fetch(
    reads: Sequence[PartitionRead],
    located: Sequence[Located],
    max_bytes: int,
    is_cold: Callable[[ReadUnit], bool],
    shrinks: Mapping[int, int],
) -> list[list[ReadUnit]]:
    """Chooses the units to load for each read. Those that are cold take a request to the store.

    `shrinks` says, by log, how many times smaller compression makes its row groups in a response.
    """
    plan = _Plan(reads, max_bytes, shrinks)
    wanted: list[list[ReadUnit]] = []
    sharing: dict[int, _Queue] = {}
    for place, (read, (bounds, entries)) in enumerate(zip(reads, located, strict=True)):
        if not (entries and bounds and read.offset >= bounds.start):
            wanted.append([])
            continue
        room, shrink = min(read.max_bytes, max_bytes), shrinks.get(read.log_id, 1)
        wanted.append(units := plan_log(entries, read.offset, room, shrink))
        keys = [u.entry.key if u.entry.tier is Tier.WAL and is_cold(u) else None for u in units]
        if any(keys):
            sharing[place] = _Queue(units, keys, units[-1].end < bounds.end)
    first_sharing = next(iter(sharing), None)
    for place, units in enumerate(wanted):
        if place == first_sharing:
            _sweep(plan, sharing)
        elif place not in sharing:
            for unit in units:
                if not plan.add(place, unit):
                    break
    return plan.units


class _Plan:
    """The units chosen so far, and the room that they leave in the response and in memory."""

    def __init__(
        self, reads: Sequence[PartitionRead], max_bytes: int, shrinks: Mapping[int, int]
    ) -> None:
        self.units: list[list[ReadUnit]] = [[] for _ in reads]
        self.max_bytes = self.room = max_bytes
        self._reads, self._shrinks, self._held = reads, shrinks, 0

    def add(self, place: int, unit: ReadUnit) -> bool:
        """Adds the next unit of a read, if there is room. The very first always fits."""
        read = self._reads[place]
        size = size_from(unit, read.offset, self._shrinks.get(read.log_id, 1))
        limit = min(read.max_bytes, self.max_bytes)
        if self._held:
            if self.room <= 0 or limit <= 0 or self._held >= self.max_bytes + _SPARE_BYTES:
                return False
            # A row group that would fit a later response is not cut up to fill this one.
            if unit.entry.groups and self.room < size <= limit:
                return False
        self.units[place].append(unit)
        self.room -= min(size, limit)
        self._held += max(unit.plain_size, 1)
        return True


class _Queue:
    """The units that one read could take, and for each its WAL object, if that must be read."""

    def __init__(self, units: list[ReadUnit], keys: list[str | None], has_more: bool) -> None:
        self.units, self.keys, self.has_more = units, keys, has_more

    def order(self, times: dict[str, int]) -> list[tuple[int, str, int]]:
        """When each unit is due: with the log's next object, and in order of position there."""
        due, order = None, []
        for unit, key in zip(reversed(self.units), reversed(self.keys), strict=True):
            if key:
                due = times[key], key, unit.entry.extents[0].position
            order.append(due or (unit.append_time, "", 0))
        return order[::-1]


def _sweep(plan: _Plan, queues: dict[int, _Queue]) -> None:
    """Plans whole objects, oldest first, until the room is full or a log can take no more.

    To go on without that log would mean reading the same objects again for it. The next object of
    the first read comes before all others, so that a log which is far ahead of the rest moves too.
    """
    times: dict[str, int] = {}
    sizes = Counter[str]()
    for queue in queues.values():
        for unit, key in zip(queue.units, queue.keys, strict=True):
            if key:
                times.setdefault(key, unit.append_time)
                sizes[key] += unit.size
    times[next(iter(times))] = _AT_ONCE
    orders = {place: queue.order(times) for place, queue in queues.items()}
    heads = sorted((order[0], place) for place, order in orders.items())
    begun: set[str] = set()
    held_back = False
    while heads:
        (time, key, _), place = heapq.heappop(heads)
        if key and key not in begun:
            is_cut = sizes[key] > plan.room < plan.max_bytes // 2
            if begun and (held_back or is_cut or len(begun) == MAX_OBJECTS):
                return
            begun.add(key)
        queue, taken = queues[place], len(plan.units[place])
        if not plan.add(place, queue.units[taken]):
            continue
        if taken + 1 < len(queue.units):
            heapq.heappush(heads, (orders[place][taken + 1], place))
        elif queue.has_more and time != _AT_ONCE:
            held_back = True
