"""Reads and writes each log's row. Whoever changes several locks them first, in id order.

On PostgreSQL a plain lookup or scan of `logs` may visit every old version of a row, for the reason
that `primary_keys` gives. The queries here do not.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.logs import Bounds, LogState
from lakestream.api.units import INT64_MAX
from lakestream.metadata import dialect, primary_keys
from lakestream.metadata.schema import logs


class LogOffsets(NamedTuple):
    """The columns of a `LogRow` that every fetch reads. Each further one would cost it time."""

    id: int
    state: int
    start_offset: int
    end_offset: int
    compacted_offset: int
    materialized_offset: int
    open_offset: int

    @property
    def bounds(self) -> Bounds:
        _, state, start, end, compacted, materialized, open_offset = self
        stable = end if open_offset == INT64_MAX else max(open_offset, start)
        return Bounds(start, end, compacted, materialized, LogState(state), stable)


class LogRow(NamedTuple):
    """A row of the table `logs`: one log's offsets, and the counters that drive its compaction."""

    id: int
    state: int
    start_offset: int
    end_offset: int
    compacted_offset: int
    materialized_offset: int
    merged_offset: int  # The compacted offset at which merging last looked.
    cleaned_offset: int  # Below it, each key occurs once.
    tombstone_offset: int  # Below it, tombstones have stood alone since `tombstone_time`.
    tombstone_time: int  # 0 when there are none.
    append_time: int
    appended_bytes: int
    waiting_bytes: int  # Neither packed nor Parquet; the oldest was appended at `waiting_since`.
    waiting_since: int
    inline_bytes: int
    open_offset: int = INT64_MAX  # Where the earliest open transaction begins, if there is one.
    # With the offsets that an exact recovery passed. It starts again when key compaction or a
    # recovery removes records, so all that it counts lie above their gap, and never explain it.
    aborted_records: int = 0

    @property
    def decided_offset(self) -> int:
        """The entries below it are final. A trim may have moved the stable offset beyond it."""
        return min(self.end_offset, self.open_offset)

    @property
    def bounds(self) -> Bounds:
        return LogOffsets(*self[:6], self.open_offset).bounds


_NAMES = ", ".join(LogRow._fields)
_CHOSEN_ON_SQLITE = (
    f"SELECT {_NAMES} FROM logs WHERE id IN (SELECT value FROM json_each(?)) ORDER BY id"
)
_NEWEST = (
    f"FROM logs, {primary_keys.IN_KEY_ORDER} WHERE id = wanted.id ORDER BY end_offset DESC LIMIT 1"
)
_CHOSEN = f"""
SELECT found.* FROM unnest(%s::bigint[]) AS wanted(id),
LATERAL (SELECT {_NAMES} {_NEWEST} {{}}) AS found
"""
_LOADED, _LOCKED = _CHOSEN.format(""), _CHOSEN.format("FOR UPDATE OF logs")
_OFFSETS = {
    name: query.replace(_NAMES, ", ".join(LogOffsets._fields))
    for name, query in (("postgresql", _LOADED), ("sqlite", _CHOSEN_ON_SQLITE))
}
_LIVE = f"state <> {int(LogState.PURGED)}"
_UNMATERIALIZED = "materialized_offset < end_offset AND materialized_offset < open_offset"
_HOLD = f"""
UPDATE logs SET open_offset = wanted.at FROM unnest(%b::bigint[], %b::bigint[]) AS wanted(id, at)
WHERE logs.ctid = (SELECT logs.ctid {_NEWEST}) AND open_offset > wanted.at
"""
_HOLD_ON_SQLITE = "UPDATE logs SET open_offset = min(open_offset, ?2) WHERE id = ?1"


def _rows(connection: sa.Connection, query: str, *values: Any) -> dict[int, LogRow]:
    return {row[0]: LogRow._make(row) for row in connection.exec_driver_sql(query, values).all()}


def _every_log(connection: sa.Connection) -> str:
    """What to select from, in order to see each log."""
    return f"({primary_keys.select_all(connection, logs)}) AS logs"


def _where(connection: sa.Connection, condition: str) -> dict[int, LogRow]:
    source = _every_log(connection)
    return _rows(connection, f"SELECT {_NAMES} FROM {source} WHERE {condition} ORDER BY id")


def _chosen(
    connection: sa.Connection, query: str, ids: Collection[int], around: str = "{}"
) -> dict[int, LogRow]:
    if not ids:
        return {}
    query = query if dialect.is_postgresql(connection) else _CHOSEN_ON_SQLITE
    return _rows(connection, around.format(query), _listed(connection, ids))


def _listed(connection: sa.Connection, ids: Collection[int]) -> str:
    listed = ",".join(f"{log_id:d}" for log_id in sorted(set(ids)))
    return f"{{{listed}}}" if dialect.is_postgresql(connection) else f"[{listed}]"


def load(connection: sa.Connection, ids: Collection[int] | None = None) -> dict[int, LogRow]:
    return _where(connection, "true") if ids is None else _chosen(connection, _LOADED, ids)


def load_offsets(connection: sa.Connection, ids: Collection[int]) -> list[LogOffsets]:
    if not ids:
        return []
    query, listed = _OFFSETS[connection.dialect.name], _listed(connection, ids)
    return list(map(LogOffsets._make, connection.exec_driver_sql(query, (listed,)).all()))


def lock(connection: sa.Connection, ids: Collection[int]) -> dict[int, LogRow]:
    return _chosen(connection, _LOCKED, ids)


def save(connection: sa.Connection, rows: Collection[LogRow], *columns: str) -> None:
    """Writes the named columns of rows that this transaction has locked."""
    names = ("id", *columns)
    values = [[getattr(row, name) for name in names] for row in rows]
    if not dialect.is_postgresql(connection):
        dialect.put_rows(connection, logs, names, values, replace=True)
    elif values:
        statement = (
            f"UPDATE logs SET {', '.join(f'{name} = wanted.{name}' for name in columns)} "
            f"FROM unnest({', '.join(['%b::bigint[]'] * len(names))}) "
            f"AS wanted({', '.join(names)}) WHERE logs.ctid = (SELECT logs.ctid {_NEWEST})"
        )
        connection.exec_driver_sql(statement, tuple(map(list, zip(*values, strict=True))))


def hold(connection: sa.Connection, offsets: Mapping[int, int]) -> None:
    """Keeps the stable offsets of locked logs from passing these offsets."""
    if not offsets:
        return
    if dialect.is_postgresql(connection):
        connection.exec_driver_sql(_HOLD, (list(offsets), list(offsets.values())))
    else:
        connection.exec_driver_sql(_HOLD_ON_SQLITE, list(offsets.items()))


def create(connection: sa.Connection, ids: Sequence[int]) -> None:
    dialect.put_rows(connection, logs, ("id",), [(log_id,) for log_id in ids])


def close(connection: sa.Connection, ids: Collection[int], state: LogState) -> None:
    """Moves the logs to `state`, except those that are further already."""
    rows = lock(connection, ids).values()
    save(connection, [row._replace(state=max(row.state, int(state))) for row in rows], "state")


def set_materialized(connection: sa.Connection, offsets: Mapping[int, int]) -> None:
    rows = lock(connection, offsets).values()
    behind = [row for row in rows if row.materialized_offset != offsets[row.id]]
    moved = [row._replace(materialized_offset=offsets[row.id]) for row in behind]
    save(connection, moved, "materialized_offset")


def waiting(connection: sa.Connection) -> dict[int, LogRow]:
    """The logs that have something to compact."""
    decided = "compacted_offset < end_offset AND compacted_offset < open_offset"
    return _where(connection, f"{decided} AND {_LIVE}")


def unmaterialized(connection: sa.Connection, ids: Collection[int] | None) -> dict[int, LogRow]:
    """Those of the logs whose table lacks a committed record. None: of every stream's logs."""
    if ids is None:
        return _where(connection, f"{_UNMATERIALIZED} AND state < {LogState.RETIRED:d}")
    behind = f"SELECT * FROM ({{}}) AS chosen WHERE {_UNMATERIALIZED}"
    return _chosen(connection, _LOADED, ids, behind)


def unmerged(connection: sa.Connection) -> dict[int, LogRow]:
    return _where(connection, f"merged_offset < compacted_offset AND {_LIVE}")


def purged(connection: sa.Connection) -> dict[int, LogRow]:
    return _where(connection, f"NOT {_LIVE}")


def inline_bytes(connection: sa.Connection) -> int:
    """Of the whole cluster, with the purged logs that GC has yet to erase."""
    total = f"SELECT sum(inline_bytes) FROM {_every_log(connection)} WHERE inline_bytes > 0"
    return int(connection.exec_driver_sql(total).scalar() or 0)


def inline_backlog(connection: sa.Connection) -> tuple[int, int | None]:
    """The inline bytes of the whole cluster, and when the oldest of those logs began to wait.

    A log that waits for an open transaction is not waiting for a compactor.
    """
    since = "min(CASE WHEN compacted_offset < open_offset THEN waiting_since END)"
    totals = f"SELECT sum(inline_bytes), {since} FROM {_every_log(connection)}"
    size, oldest = connection.exec_driver_sql(f"{totals} WHERE inline_bytes > 0 AND {_LIVE}").one()
    return int(size or 0), oldest
