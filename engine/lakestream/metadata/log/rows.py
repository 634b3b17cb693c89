"""Reads and writes each log's row. Whoever changes several locks them first, in id order."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.logs import Bounds, LogState
from lakestream.metadata import dialect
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


_ROWS = sa.select(*(logs.c[name] for name in LogRow._fields)).order_by(logs.c.id)
_CHOSEN = dialect.built_once(lambda c: _ROWS.where(dialect.among_parameter(c, logs.c.id, "ids")))
_LOCKED = dialect.built_once(lambda c: _CHOSEN(c).with_for_update())


def _rows(connection: sa.Connection, query: sa.Select[Any], **values: Any) -> dict[int, LogRow]:
    return {row[0]: LogRow._make(row) for row in connection.execute(query, values).all()}


def load(connection: sa.Connection, ids: Collection[int] | None = None) -> dict[int, LogRow]:
    if ids is None:
        return _rows(connection, _ROWS)
    return _rows(connection, _CHOSEN(connection), ids=list(ids))


def lock(connection: sa.Connection, ids: Collection[int]) -> dict[int, LogRow]:
    return _rows(connection, _LOCKED(connection), ids=list(ids)) if ids else {}


def save(connection: sa.Connection, rows: Collection[LogRow], *columns: str) -> None:
    """Writes the named columns of rows that this transaction has locked."""
    names = ("id", *columns)
    values = [[getattr(row, name) for name in names] for row in rows]
    dialect.put_rows(connection, logs, names, values, replace=True)


def create(connection: sa.Connection, ids: Sequence[int]) -> None:
    dialect.put_rows(connection, logs, ("id",), [(log_id,) for log_id in ids])


def close(connection: sa.Connection, ids: Collection[int], state: LogState) -> None:
    """Moves the logs to `state`, except those that are further already."""
    rows = lock(connection, ids).values()
    save(connection, [row._replace(state=max(row.state, int(state))) for row in rows], "state")


def set_materialized(connection: sa.Connection, offsets: Mapping[int, int]) -> None:
    rows = lock(connection, offsets).values()
    moved = [row._replace(materialized_offset=offsets[row.id]) for row in rows]
    save(connection, moved, "materialized_offset")


def waiting(connection: sa.Connection) -> dict[int, LogRow]:
    """The logs that have something to compact."""
    behind = logs.c.compacted_offset < logs.c.end_offset
    return _rows(connection, _ROWS.where(behind, logs.c.state != int(LogState.PURGED)))


def unmerged(connection: sa.Connection) -> dict[int, LogRow]:
    grown = logs.c.merged_offset < logs.c.compacted_offset
    return _rows(connection, _ROWS.where(grown, logs.c.state != int(LogState.PURGED)))


def inline_backlog(connection: sa.Connection) -> tuple[int, int | None]:
    """The inline bytes of the whole cluster, and when the oldest of those logs began to wait."""
    totals = sa.select(sa.func.sum(logs.c.inline_bytes), sa.func.min(logs.c.waiting_since))
    live = logs.c.state != int(LogState.PURGED)
    size, since = connection.execute(totals.where(logs.c.inline_bytes > 0, live)).one()
    return int(size or 0), since
