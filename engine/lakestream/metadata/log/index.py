"""Reads and changes the index, which says where each offset range of a log is stored."""

import functools
import struct
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from lakestream.api.logs import (
    Extent,
    IndexEntry,
    PartitionRead,
    RowGroup,
    Tier,
    dropped_error,
    is_pack,
)
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata import dialect
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.ranges import within
from lakestream.metadata.schema import log_index as index

_EXTENT = struct.Struct(">qI")
_ROW_GROUP = struct.Struct(">qIqqqqqII")
_TIERS = {int(tier): tier for tier in Tier}
COLUMNS = (
    *("log_id", "start_offset", "end_offset", "tier", "records", "size", "max_timestamp"),
    *("first_append_time", "append_time", "log_append_time", "object_key", "extents", "checksum"),
    *("row_groups", "inline"),
)
ENTRIES = sa.select(*(index.c[name] for name in COLUMNS))
_WITHOUT_INLINE = sa.select(*(index.c[name] for name in COLUMNS[:-1]), sa.null())
_OUTLINES = sa.select(*(index.c[name] for name in COLUMNS[:-2]), sa.null(), sa.null())

# The entries from an offset on, up to the one that fills the byte budget. The first may be mostly
# behind the offset, so it does not count.
_FOLLOWING = """
SELECT {columns} FROM (
    SELECT *, sum(size) OVER run - size - first_value(size) OVER run AS ahead FROM (
        SELECT log_index.* FROM {source} WHERE log_id = {log} AND end_offset > {offset}
        ORDER BY end_offset LIMIT {rows}
    ) AS near WINDOW run AS (ORDER BY end_offset)
) AS counted WHERE ahead < {budget} ORDER BY end_offset
"""
_NAMES = ", ".join(COLUMNS)
# About the memory that an entry takes once it is loaded. `_cost` must give the same.
_COST = "600 + coalesce(length(inline), 0) + 4 * coalesce(length(row_groups), 0)"
_FOLLOWING_BYTES = 8 * MIB
# Statistics lag behind a log that grows fast, and PostgreSQL would then read and sort all its later
# entries. The series keeps it to the primary key's order, as in `rows`.
_IN_ORDER = "log_index, generate_series(1, (SELECT 1))"
_FOLLOWING_ONE = {
    name: _FOLLOWING.format(columns=_NAMES, source=source, log=m, offset=m, rows=m, budget=m)
    for name, source, m in (("sqlite", "log_index", "?"), ("postgresql", _IN_ORDER, "%s"))
}
_FOLLOWING_EACH = _FOLLOWING.format(
    columns=_NAMES, source=_IN_ORDER, log="w.log", offset="w.at", rows="%b", budget="w.budget"
)
_FOLLOWING_MANY = f"""
SELECT place, {_NAMES} FROM (
    SELECT w.place, entry.*, sum({_COST}) OVER (ORDER BY w.place, end_offset) - ({_COST}) AS spent
    FROM unnest(%b::bigint[], %b::bigint[], %b::bigint[])
        WITH ORDINALITY AS w(log, at, budget, place),
    LATERAL ({_FOLLOWING_EACH}) AS entry
) AS costed WHERE spent < %b ORDER BY place, end_offset
"""


def following(
    connection: sa.Connection, reads: Sequence[PartitionRead], max_entries: int = 256
) -> list[list[IndexEntry]]:
    """Returns the entries that fill each read. Reads past a fixed amount of memory are left out."""
    found: list[list[IndexEntry]] = []
    # A fetch at the tail mostly has one log to look up, and the statement for many is slow to plan.
    if len(reads) == 1 or not dialect.is_postgresql(connection):
        spent, query = 0, _FOLLOWING_ONE[connection.dialect.name]
        while len(found) < len(reads) and spent < _FOLLOWING_BYTES:
            log_id, offset, budget = reads[len(found)]
            rows = connection.exec_driver_sql(query, (log_id, offset, max_entries, budget)).all()
            found.append([entry_of(row) for row in rows])
            spent += sum(map(_cost, found[-1]))
    elif reads:
        found, place = [[] for _ in reads], 0
        arguments = (*map(list, zip(*reads, strict=True)), max_entries, _FOLLOWING_BYTES)
        for place, *row in connection.exec_driver_sql(_FOLLOWING_MANY, arguments).all():
            found[place - 1].append(entry_of(row))
        if fill_memory(found):
            del found[place:]
    return found


def fill_memory(found: Iterable[list[IndexEntry]]) -> bool:
    """Whether these entries take all the memory that one lookup may have."""
    return sum(_cost(entry) for entries in found for entry in entries) >= _FOLLOWING_BYTES


def _cost(entry: IndexEntry) -> int:
    return 600 + len(entry.inline or b"") + 4 * _ROW_GROUP.size * len(entry.groups)


def between(
    connection: sa.Connection,
    log_id: int,
    start: int = 0,
    end: int = INT64_MAX,
    limit: int | None = None,
    *,
    inline: bool = False,
) -> list[IndexEntry]:
    """The entries that overlap the range; their inline bytes only when asked for."""
    query = (ENTRIES if inline else _WITHOUT_INLINE).where(
        index.c.log_id == log_id, index.c.end_offset > start, index.c.start_offset < end
    )
    return entries_of(connection, query.order_by(index.c.end_offset).limit(limit))


def compacted(connection: sa.Connection, after: Mapping[int, int]) -> dict[int, list[IndexEntry]]:
    """The Parquet entries of each log that end above its offset, without their row groups."""
    above = within(connection, {log_id: (offset, INT64_MAX) for log_id, offset in after.items()})
    query = _OUTLINES.where(above, index.c.tier == int(Tier.PARQUET))
    found: dict[int, list[IndexEntry]] = {}
    for entry in sorted(entries_of(connection, query), key=lambda entry: entry.end):
        found.setdefault(entry.log_id, []).append(entry)
    return found


def naming(connection: sa.Connection, keys: Collection[str]) -> dict[str, IndexEntry]:
    """The entries of those of the compacted objects that are indexed, by key."""
    query = _WITHOUT_INLINE.where(dialect.among(connection, index.c.object_key, keys))
    return {str(entry.key): entry for entry in entries_of(connection, query)}


def last(connection: sa.Connection, log_id: int, below: int = INT64_MAX) -> IndexEntry | None:
    query = _WITHOUT_INLINE.where(index.c.log_id == log_id, index.c.start_offset < below)
    return _first(connection, query.order_by(index.c.end_offset.desc()))


def reaching_time(
    connection: sa.Connection, log_id: int, start: int, timestamp: int
) -> IndexEntry | None:
    """The first entry after `start` that holds a record at or after the timestamp."""
    query = ENTRIES.where(
        index.c.log_id == log_id, index.c.end_offset > start, index.c.max_timestamp >= timestamp
    )
    return _first(connection, query.order_by(index.c.end_offset))


def newest(connection: sa.Connection, log_id: int, start: int) -> list[IndexEntry]:
    """The two entries with the highest timestamps. The first's may be that of a trimmed record."""
    query = ENTRIES.where(index.c.log_id == log_id, index.c.end_offset > start)
    order = (index.c.max_timestamp.desc(), index.c.end_offset)
    return entries_of(connection, query.order_by(*order).limit(2))


def sizes(connection: sa.Connection, log_ids: Collection[int]) -> dict[int, int]:
    query = sa.select(index.c.log_id, sa.func.sum(index.c.size)).group_by(index.c.log_id)
    rows = connection.execute(query.where(dialect.among(connection, index.c.log_id, log_ids)))
    return dict.fromkeys(log_ids, 0) | {log_id: int(size) for log_id, size in rows}


def size_from(connection: sa.Connection, log_id: int, start: int) -> int:
    """The total size of the entries that lie wholly at or above the offset."""
    above = (index.c.log_id == log_id, index.c.end_offset > start, index.c.start_offset >= start)
    return int(connection.scalar(sa.select(sa.func.sum(index.c.size)).where(*above)) or 0)


def removed_from(connection: sa.Connection, log_id: int, start: int) -> int:
    """How many records from about `start` on are gone, of those that a reader may have had.

    It needs one snapshot. It is never too low, but counts the aborts from before the last removal.
    """
    if not (log := logs.load(connection, [log_id]).get(log_id)):
        raise dropped_error(log_id)
    totals = sa.select(sa.func.min(index.c.start_offset), sa.func.sum(index.c.records))
    query = totals.where(index.c.log_id == log_id, index.c.end_offset > start)
    first, records = connection.execute(query).one()
    low = start if first is None else min(first, start)
    return max(log.end_offset - low - int(records or 0) - log.aborted_records, 0)


def summaries(connection: sa.Connection) -> dict[int, tuple[int, int, int]]:
    """For each log with entries: its size, its oldest append time and its first entry's end."""
    firsts = sa.func.min(index.c.first_append_time), sa.func.min(index.c.end_offset)
    query = sa.select(index.c.log_id, sa.func.sum(index.c.size), *firsts)
    rows = connection.execute(query.group_by(index.c.log_id))
    return {log_id: (int(size), oldest, first_end) for log_id, size, oldest, first_end in rows}


def add(
    connection: sa.Connection, entries: Iterable[IndexEntry], producer_ids: Sequence[int] = ()
) -> None:
    """Adds the entries. Those of transactions come with the producer id of each."""
    rows = [row_of(entry) for entry in entries]
    if producer_ids:
        rows = [(*row, producer_id) for row, producer_id in zip(rows, producer_ids, strict=True)]
    columns = (*COLUMNS, "producer_id") if producer_ids else COLUMNS
    dialect.put_rows(connection, index, columns, rows)


def remove(connection: sa.Connection, log_id: int, start: int, end: int) -> tuple[int, int]:
    """Removes the entries that end in (start, end]; gives their loose and inline bytes."""
    inside = (index.c.log_id == log_id, index.c.end_offset > start, index.c.end_offset <= end)
    statement = (
        index.delete().where(*inside).returning(index.c.tier, index.c.size, index.c.object_key)
    )
    rows = connection.execute(statement).all()
    return (
        sum(size for tier, size, key in rows if tier != Tier.PARQUET and not is_pack(key)),
        sum(size for tier, size, _ in rows if tier == Tier.INLINE),
    )


def entries_of(connection: sa.Connection, query: sa.Select[Any]) -> list[IndexEntry]:
    return [entry_of(row) for row in connection.execute(query)]


def _first(connection: sa.Connection, query: sa.Select[Any]) -> IndexEntry | None:
    return next(iter(entries_of(connection, query.limit(1))), None)


def row_of(entry: IndexEntry) -> tuple[Any, ...]:
    """The entry's values for `COLUMNS`."""
    return (
        *(entry.log_id, entry.start, entry.end, int(entry.tier), entry.records, entry.size),
        *(entry.max_timestamp, entry.first_append_time, entry.append_time),
        *(entry.log_append_time, entry.key),
        b"".join(_EXTENT.pack(*extent) for extent in entry.extents),
        entry.checksum,
        b"".join(_ROW_GROUP.pack(*group) for group in entry.groups),
        entry.inline,
    )


def entry_of(row: Sequence[Any]) -> IndexEntry:
    log_id, start, end, tier, *numbers, log_append_time, key, extents, crc, groups, inline = row
    extents = tuple(map(Extent._make, _EXTENT.iter_unpack(extents)))
    location = key, extents, crc, _row_groups(groups) if groups else (), inline
    return IndexEntry._make(
        (log_id, start, end, _TIERS[tier], *numbers, bool(log_append_time), *location)
    )


@functools.lru_cache(64)  # A replay looks the same entries up for each of their groups.
def _row_groups(packed: bytes) -> tuple[RowGroup, ...]:
    return tuple(map(RowGroup._make, _ROW_GROUP.iter_unpack(packed)))
