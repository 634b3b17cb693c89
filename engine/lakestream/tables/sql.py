"""The SQL for the progress of each table, and for the health of table catalogs."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from lakestream.api.catalog import Catalog
from lakestream.api.policy import TableCatalog
from lakestream.api.safeguards import awaited_tables
from lakestream.api.status import CatalogStatus, MaterializationState, MaterializationStatus
from lakestream.api.streams import Stream
from lakestream.api.tables import MAIN, DeclaredTable, stream_id_of, table_at, tables_of, target_of
from lakestream.metadata import catalog as stored_catalog
from lakestream.metadata import dialect, schema
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log import scans
from lakestream.tables import misfits
from lakestream.tables.state import CatalogCheck, Progress, digest
from lakestream.tables.status import lag_seconds, status_of

materializations = sa.Table(
    "materializations",
    schema.SCHEMA,
    sa.Column("stream_id", sa.Text, primary_key=True),  # It holds `DeclaredTable.key`.
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("due", sa.BigInteger, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)
checks = sa.Table(
    "table_catalog_checks",
    schema.SCHEMA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("failure", sa.Text, nullable=False),
    sa.Column("since", sa.BigInteger, nullable=False),
)
_NEARLY_ALL = 0.8
_BLANK = Progress("", "")
_progress = msgspec.json.Decoder(Progress).decode


class LastAttempt(NamedTuple):
    """What the scheduler needs to know of a stream's last delivery attempt."""

    settings: str  # A digest of the settings that it saw.
    state: MaterializationState
    due: bool  # It is time for another, even if nothing has changed.


def load(connection: sa.Connection, keys: Collection[str]) -> dict[str, tuple[Progress, str]]:
    """Reads tables' progress, and the digest of the settings that each was saved under."""
    m = materializations.c
    query = sa.select(m.stream_id, m.body, m.settings)
    rows = connection.execute(query.where(dialect.among(connection, m.stream_id, keys)))
    return {key: (_progress(body), settings) for key, body, settings in rows}


def progress_of(connection: sa.Connection, keys: Collection[str]) -> dict[str, Progress]:
    return {key: progress for key, (progress, _) in load(connection, keys).items()}


def deferring(connection: sa.Connection) -> dict[str, Progress]:
    """Reads the progress of the tables that have an edit of their retention waiting."""
    m = materializations.c
    keys = connection.scalars(sa.select(m.stream_id).where(m.body.contains('"deferred":')))
    return progress_of(connection, keys.all())


def excesses(connection: sa.Connection, catalog: Catalog) -> dict[str, list[misfits.Excess]]:
    """Reads, by table key, the shares of bad records and rescued values that call for a warning."""
    m, found = materializations.c, {}
    rows = connection.execute(
        sa.select(m.stream_id, m.body).where(m.body.contains('"faults":'))
    ).all()
    now_ms = dialect.now_ms(connection) if rows else 0
    for key, body in rows:
        table, progress = table_at(catalog, key), _progress(body)
        if table and table.resolution.full_name == progress.table:
            found[key] = list(misfits.excesses(progress.recent, now_ms))
    return found


def save(
    connection: sa.Connection,
    lease: leases.Lease,
    catalog: Catalog,
    key: str,
    progress: Progress,
    settings: str,
    due: int,  # When to make the next attempt even if nothing changes.
    needed_from: Mapping[int, int],
) -> None:
    """Stores the progress under the lease. Retention may go to `needed_from`, by log id."""
    leases.check(connection, lease)
    _put(connection, key, progress, settings, due)
    if not needed_from:
        return
    stream_id = stream_id_of(key)
    if key == stream_id and not _has_additional(catalog, stream_id):
        logs.set_materialized(connection, needed_from)
        # The logs are locked, so an edit that adds a table is either seen here or comes afterwards.
        if not _has_additional(stored_catalog.refreshed(connection, catalog), stream_id):
            return
    settle(connection, catalog, stream_id, needed_from)


def settle(
    connection: sa.Connection, catalog: Catalog, stream_id: str, log_ids: Collection[int]
) -> None:
    """Lets retention go as far in these logs as all tables of their stream allow."""
    rows = logs.lock(connection, log_ids)
    catalog = stored_catalog.refreshed(connection, catalog)
    if stream := catalog.by_id.get(stream_id):
        logs.set_materialized(connection, _needed_by_all(connection, catalog, stream, rows))


def unsettled(
    connection: sa.Connection, catalog: Catalog, streams: Collection[Stream]
) -> list[Stream]:
    """Lists the streams for which `settle` has work, as it has once the slowest table is gone."""
    behind = logs.unmaterialized(connection, [i for stream in streams for i in stream.log_ids])
    found = []
    for stream in streams:
        if rows := {i: behind[i] for i in stream.log_ids if i in behind}:
            needed = _needed_by_all(connection, catalog, stream, rows)
            if any(needed[i] != row.materialized_offset for i, row in rows.items()):
                found.append(stream)
    return found


def move(
    connection: sa.Connection,
    held: Collection[leases.Lease],
    source: str,
    target: str | None,
    heir: DeclaredTable,
) -> None:
    """Gives the progress under the key `source`, if it is still that of `target`, to `heir`."""
    leases.check(connection, *held)
    progress = progress_of(connection, [source]).get(source)
    if progress and progress.target == target:
        # Each key has its own count of redrives, and a different one would ask for another.
        status = replace(progress.redrive.status, request=heir.stream.redrives)
        progress = replace(progress, redrive=replace(progress.redrive, status=status))
        forget(connection, [source])
        _put(connection, heir.key, progress, "", 0)


def forget(connection: sa.Connection, keys: Collection[str]) -> None:
    gone = dialect.among(connection, materializations.c.stream_id, keys)
    connection.execute(materializations.delete().where(gone))


def last_attempts(connection: sa.Connection) -> dict[str, LastAttempt]:
    m, now = materializations.c, dialect.now_ms(connection)
    rows = connection.execute(sa.select(m.stream_id, m.settings, m.state, m.due))
    return {
        key: LastAttempt(settings, MaterializationState(state), due <= now)
        for key, settings, state, due in rows
    }


def backlogs(
    connection: sa.Connection, tables: Mapping[int, Sequence[DeclaredTable]], total: int
) -> Counter[str]:
    """Reads, by table key, how many offsets each table lacks. `tables` is by log id.

    The cluster has `total` logs.
    """
    # Naming no log is cheapest, but brings a row for each one that has records and no table.
    named = tables if len(tables) < total * _NEARLY_ALL else None
    lacking = _lacking(connection, tables, logs.unmaterialized(connection, named))
    return Counter({key: sum(r.end - r.start for r in ranges) for key, ranges in lacking.items()})


def lags(
    connection: sa.Connection,
    tables: Collection[DeclaredTable],
    known: Mapping[str, Progress] | None = None,
) -> dict[str, int]:
    """Reads, by table key, the lag in seconds of each table that lacks a record."""
    readers = by_log(tables)
    lacking = _lacking(connection, readers, logs.unmaterialized(connection, readers))
    if not lacking:
        return {}
    times = scans.first_append_times(connection, list({*chain.from_iterable(lacking.values())}))
    oldest = {
        key: min(found)
        for key, ranges in lacking.items()
        if (found := [times[each] for each in ranges if each in times])
    }
    if known is None:
        known = progress_of(connection, oldest)
    now = dialect.now_ms(connection)
    return {key: lag_seconds(known.get(key), time, now) for key, time in oldest.items()}


def by_log(tables: Iterable[DeclaredTable]) -> dict[int, list[DeclaredTable]]:
    found: dict[int, list[DeclaredTable]] = {}
    for table in tables:
        for log_id in table.stream.log_ids:
            found.setdefault(log_id, []).append(table)
    return found


def statuses(
    connection: sa.Connection, catalog: Catalog, streams: Iterable[Stream]
) -> dict[str, dict[str, MaterializationStatus]]:
    """Reads the status of each table, by stream id and then by `DeclaredTable.policy_name`."""
    tables = [table for stream in streams for table in tables_of(catalog, stream)]
    if not tables:
        return {}
    known = progress_of(connection, [table.key for table in tables])
    behind, checked = lags(connection, tables, known), _checks(connection, catalog)
    found: dict[str, dict[str, MaterializationStatus]] = {}
    for key, policy_name, stream, table in tables:
        check = checked.get(table.catalog.name, CatalogCheck())
        status = status_of(table, known.get(key), behind.get(key), check, stream.redrives)
        found.setdefault(stream.id, {})[policy_name] = status
    return found


def stream_statuses(
    connection: sa.Connection, catalog: Catalog, streams: Iterable[Stream]
) -> dict[str, MaterializationStatus]:
    """Reads the status of each stream's main table, by stream id, where it has one."""
    found = statuses(connection, catalog, streams)
    return {id_: tables[MAIN] for id_, tables in found.items() if MAIN in tables}


def record_check(connection: sa.Connection, catalog: TableCatalog, failure: str) -> None:
    """Stores the result of a catalog's health check. `failure` is "" if it was reached."""
    row = (catalog.name, digest(catalog), failure, dialect.now_ms(connection))
    dialect.put_rows(connection, checks, tuple(checks.c.keys()), [row], replace=True)


def catalog_statuses(connection: sa.Connection, catalog: Catalog) -> dict[str, CatalogStatus]:
    """Reads the health of the table catalogs that were checked since they last changed."""
    found = _checks(connection, catalog)
    return {name: CatalogStatus(not check.failure, check.failure) for name, check in found.items()}


def _put(connection: sa.Connection, key: str, progress: Progress, settings: str, due: int) -> None:
    row = (key, settings, progress.state.value, due, msgspec.json.encode(progress).decode())
    names = tuple(materializations.c.keys())
    dialect.put_rows(connection, materializations, names, [row], replace=True)


def _has_additional(catalog: Catalog, stream_id: str) -> bool:
    return stream_id in catalog.by_id and bool(catalog.by_id[stream_id].additional)


def _own_progress(
    connection: sa.Connection, tables: Collection[DeclaredTable]
) -> dict[str, Progress]:
    """Reads each table's progress. One that has none, or only another table's, gets a blank."""
    known = progress_of(connection, [table.key for table in tables]) if tables else {}
    return {
        key: known[key] if key in known and known[key].target == target_of(table) else _BLANK
        for key, _, _, table in tables
    }


def _needed_by_all(
    connection: sa.Connection, catalog: Catalog, stream: Stream, rows: Mapping[int, logs.LogRow]
) -> dict[int, int]:
    """Returns, for these logs of the stream, the first offset that any of its tables needs."""
    awaited = awaited_tables(catalog, stream)
    each = list(_own_progress(connection, awaited).values()) if awaited else [_BLANK]
    return {
        log_id: min([rows[log_id].bounds.stable, *(p.needed_from(partition) for p in each)])
        for partition, log_id in enumerate(stream.log_ids)
        if log_id in rows
    }


def _lacking(
    connection: sa.Connection,
    tables: Mapping[int, Sequence[DeclaredTable]],
    behind: Mapping[int, logs.LogRow],
) -> dict[str, list[scans.LogRange]]:
    """Returns, by table key, what each table lacks of the logs that some table is `behind` in."""
    concerned = {table.key: table for log_id in behind for table in tables.get(log_id, ())}
    # A log's row has the offset of the slowest table, which is enough for a stream with one.
    own = _own_progress(connection, [t for t in concerned.values() if t.stream.additional])
    found: dict[str, list[scans.LogRange]] = {}
    for key, table in concerned.items():
        for partition, log_id in enumerate(table.stream.log_ids):
            if row := behind.get(log_id):
                start = own[key].needed_from(partition) if key in own else row.materialized_offset
                if start < row.decided_offset:
                    lacked = scans.LogRange(log_id, start, row.decided_offset)
                    found.setdefault(key, []).append(lacked)
    return found


def _checks(connection: sa.Connection, catalog: Catalog) -> dict[str, CatalogCheck]:
    current = {name: digest(known) for name, known in catalog.table_catalogs.items()}
    valid = (r for r in connection.execute(sa.select(checks)) if current.get(r.name) == r.settings)
    return {r.name: CatalogCheck(r.failure, r.since) for r in valid}
