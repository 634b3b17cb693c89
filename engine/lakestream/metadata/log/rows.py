"""Reads and writes each log's row. Whoever changes several locks them first, in id order.

On PostgreSQL a plain lookup or scan of `logs` may visit every old version of a row, for the reason
that `primary_keys` gives. The queries here do not.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.logs import Bounds, LogState
from lakestream.metadata import dialect, primary_keys
from lakestream.metadata.schema import logs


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

    @property
    def bounds(self) -> Bounds:
        return Bounds(
            self.start_offset,
            self.end_offset,
            self.compacted_offset,
            self.materialized_offset,
            LogState(self.state),
        )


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
_LIVE = f"state <> {int(LogState.PURGED)}"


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
    listed = ",".join(f"{log_id:d}" for log_id in sorted(set(ids)))
    if dialect.is_postgresql(connection):
        return _rows(connection, around.format(query), f"{{{listed}}}")
    return _rows(connection, around.format(_CHOSEN_ON_SQLITE), f"[{listed}]")


def load(connection: sa.Connection, ids: Collection[int] | None = None) -> dict[int, LogRow]:
    return _where(connection, "true") if ids is None else _chosen(connection, _LOADED, ids)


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
    return _where(connection, f"compacted_offset < end_offset AND {_LIVE}")


def unmaterialized(connection: sa.Connection, ids: Collection[int] | None) -> dict[int, LogRow]:
    """Those of the logs that end beyond what their table holds. None: of every stream's logs."""
    if ids is None:
        return _where(
            connection, f"materialized_offset < end_offset AND state < {LogState.RETIRED:d}"
        )
    behind = "SELECT * FROM ({}) AS chosen WHERE materialized_offset < end_offset"
    return _chosen(connection, _LOADED, ids, behind)


def unmerged(connection: sa.Connection) -> dict[int, LogRow]:
    return _where(connection, f"merged_offset < compacted_offset AND {_LIVE}")


def purged(connection: sa.Connection) -> dict[int, LogRow]:
    return _where(connection, f"NOT {_LIVE}")


def inline_backlog(connection: sa.Connection) -> tuple[int, int | None]:
    """The inline bytes of the whole cluster, and when the oldest of those logs began to wait."""
    totals = f"SELECT sum(inline_bytes), min(waiting_since) FROM {_every_log(connection)}"
    size, since = connection.exec_driver_sql(f"{totals} WHERE inline_bytes > 0 AND {_LIVE}").one()
    return int(size or 0), since
