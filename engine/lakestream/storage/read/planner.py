"""Chooses the read units that fill a fetch, and cuts them into the batches to send. No I/O."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakestream.api.logs import IndexEntry, PartitionRead
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata.log.locate import Located
from lakestream.records import arrow, header
from lakestream.storage.formats.parquet import plain_size
from lakestream.storage.read.loader import Content, ReadUnit, units_of

Loaded = list[tuple[ReadUnit, Content]]

_MAX_REPLAYED_BATCH = MIB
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


def between(table: pa.Table, start: int, end: int) -> pa.Table:
    first, last = np.searchsorted(arrow.numbers(table["offset"]), [start, end]).tolist()
    return table.slice(first, last - first)


def gap_until(offset: int) -> bytes:
    """An empty batch that moves a consumer past offsets without a record."""
    return _encoded(arrow.SCHEMA.empty_table(), MIB, offset)


def _encoded(table: pa.Table, room: int, next_offset: int | None) -> bytes:
    limit = max(128, min(room, _MAX_REPLAYED_BATCH))
    return arrow.from_arrow(table, max_batch_bytes=limit, next_offset=next_offset)


def batches_of(
    loaded: Loaded, offset: int, log_start: int, room: int, first: bool
) -> tuple[bytes, int]:
    """Returns the batches from the one that holds `offset`, and the offset after the last.

    They fit into `room` bytes, except that the `first` batch of a fetch may be of any size.
    """
    parts: list[memoryview] = []
    for unit, content in loaded:
        whole = True
        if not isinstance(content, memoryview):
            rows = between(content, offset, INT64_MAX)
            most = 1 + 2 * max(room, 0) * content.num_rows // max(unit.plain_size, 1)
            whole = rows.num_rows <= most
            content = memoryview(_encoded(rows.slice(0, most), room, unit.end if whole else None))
        for _, head, part in header.split_batches(content):
            end = head.base_offset + head.last_offset_delta + 1
            if end <= offset:
                continue
            if head.base_offset < log_start:
                # It holds trimmed records: what is left of it is sent like a row group.
                rest = between(arrow.to_arrow(part), offset, INT64_MAX)
                left = unit._replace(end=end, plain_size=plain_size(rest))
                return batches_of([(left, rest)], offset, log_start, room, first)
            if len(part) > room and (parts or not first):
                return _joined(parts), offset
            parts.append(part)
            room, offset = room - len(part), end
        if not whole:
            break
    return _joined(parts), offset


def _joined(parts: list[memoryview]) -> bytes:
    """Joins the parts, without a copy if they make up one buffer, as a row group's batches do."""
    whole = parts[0].obj if parts else None
    is_whole = isinstance(whole, bytes) and len(whole) == sum(map(len, parts))
    if is_whole and all(part.obj is whole for part in parts):
        return whole  # type: ignore[return-value]
    return b"".join(parts)
