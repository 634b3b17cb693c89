"""Looks up a range of offsets in each of many logs, in a number of statements that is fixed."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.logs import IndexEntry
from lakestream.api.units import INT64_MAX, MIB
from lakestream.metadata import dialect
from lakestream.metadata.log import index

_MAX_ENTRIES = 20_000
_MAX_HELD_BYTES = 16 * MIB
# About the memory that an entry takes beyond its fixed fields.
_HELD = "coalesce(length(inline), 0) + 6 * coalesce(length(row_groups), 0)"

# The first entries of each range. Both are written so that only the primary key can serve them.
_POSTGRESQL = """
SELECT {columns} FROM json_array_elements(CAST(:ranges AS json)) AS wanted, LATERAL (
    SELECT * FROM log_index
    WHERE log_id = CAST(wanted ->> 0 AS bigint) AND end_offset > CAST(wanted ->> 1 AS bigint)
    ORDER BY end_offset LIMIT :most
) AS near WHERE start_offset < CAST(wanted ->> 2 AS bigint)
"""
_SQLITE = f"""
SELECT {{columns}} FROM json_each(:ranges) AS wanted CROSS JOIN log_index
WHERE log_id = json_extract(wanted.value, '$[0]')
    AND end_offset > json_extract(wanted.value, '$[1]')
    AND start_offset < json_extract(wanted.value, '$[2]')
    AND end_offset <= coalesce((
        SELECT later.end_offset FROM log_index AS later
        WHERE later.log_id = json_extract(wanted.value, '$[0]')
            AND later.end_offset > json_extract(wanted.value, '$[1]')
        ORDER BY later.end_offset LIMIT 1 OFFSET :most - 1
    ), {INT64_MAX})
"""


class LogRange(NamedTuple):
    """The offsets of one log from `start` to before `end`."""

    log_id: int
    start: int
    end: int


def first_entries(
    connection: sa.Connection, shares: Mapping[LogRange, int]
) -> dict[int, list[IndexEntry]]:
    """Returns, by log, the entries that its range begins with: at most those that fill its share.

    An empty list means that the range holds no record. Memory is bounded, so logs may be left out,
    the last ones first. Each log gets as many entries as the next, which keeps the entries of one
    WAL object together.
    """
    most = max(_MAX_ENTRIES // len(shares), 1)
    columns = f"log_id, start_offset, end_offset, size, {_HELD}"
    heads: dict[int, list[list[int]]] = defaultdict(list)
    for log_id, *head in connection.execute(_near(connection, columns, list(shares), most)).all():
        heads[log_id].append(head)

    found: dict[int, list[IndexEntry]] = {r.log_id: [] for r in shares if r.log_id not in heads}
    chosen, held = [], 0
    for wanted, room in shares.items():
        reached = wanted.start
        for start, end, size, memory in sorted(heads.get(wanted.log_id, ())):
            if held >= _MAX_HELD_BYTES:
                break
            room -= size * (end - max(start, reached)) // (end - start)
            reached, held = end, held + memory
            if room <= 0:
                break
        if reached > wanted.start:
            chosen.append(wanted._replace(end=min(reached, wanted.end)))
    if chosen:
        names = index.ENTRIES.selected_columns.keys()
        near = _near(connection, ", ".join(names), chosen, most).columns(*map(sa.column, names))
        for entry in sorted(index.entries_of(connection, sa.select(near.subquery()))):
            found.setdefault(entry.log_id, []).append(entry)
    return found


def first_append_times(
    connection: sa.Connection, ranges: Sequence[LogRange]
) -> dict[LogRange, int]:
    """Returns, for each range that holds a record, when its first entry began."""
    wanted = "wanted" if dialect.is_postgresql(connection) else "wanted.value"
    rows = connection.execute(
        _near(connection, f"CAST({wanted} AS text), first_append_time", ranges, 1)
    )
    return {LogRange(*json.loads(text)): time for text, time in rows}


def _near(
    connection: sa.Connection, columns: str, ranges: Sequence[LogRange], most: int
) -> sa.TextClause:
    statement = _POSTGRESQL if dialect.is_postgresql(connection) else _SQLITE
    text = sa.text(statement.format(columns=columns))
    return text.bindparams(ranges=json.dumps(ranges), most=most)
