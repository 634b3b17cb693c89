"""Chooses the read units that fill a fetch. No I/O."""

from collections.abc import Sequence

from lakestream.api.logs import IndexEntry, PartitionRead
from lakestream.api.units import MIB
from lakestream.metadata.log.locate import Located
from lakestream.storage.read.loader import ReadUnit, units_of

# A unit is loaded whole, however little of it a fetch takes.
_SPARE_BYTES = 4 * MIB


def _size_from(unit: ReadUnit, offset: int) -> int:
    return unit.plain_size * (unit.end - max(offset, unit.start)) // (unit.end - unit.start)


def plan_fetch(
    reads: Sequence[PartitionRead], located: Sequence[Located], max_bytes: int
) -> list[list[ReadUnit]]:
    """Chooses the units to load for each read, in order, until the answer is full."""
    plans: list[list[ReadUnit]] = []
    planned = held = 0
    for read, (bounds, entries) in zip(reads, located, strict=True):
        room = min(read.max_bytes, max_bytes - planned)
        has_room = not held or (room > 0 and held < max_bytes + _SPARE_BYTES)
        in_range = bounds and read.offset >= bounds.start
        plan = plan_log(entries or [], read.offset, room) if has_room and in_range else []
        sizes = [_size_from(unit, read.offset) for unit in plan]
        # A row group that would fit a later answer is not cut up to fill this one.
        if plan and plan[0].entry.groups and room < sizes[0] <= min(read.max_bytes, max_bytes):
            plan, sizes = [], []
        plans.append(plan)
        held += sum(unit.plain_size for unit in plan)
        planned += min(sum(sizes), max(room, 0))
    return plans


def plan_log(entries: list[IndexEntry], offset: int, room: int) -> list[ReadUnit]:
    """Chooses the units that fill `room`, at least one. Later row groups must fit whole."""
    plan: list[ReadUnit] = []
    size = 0
    for unit in units_of(entries, offset):
        if plan and size + (unit.plain_size if unit.entry.groups else 1) > room:
            break
        plan.append(unit)
        size += _size_from(unit, offset)
    return plan
