"""The SQL for the progress of each stream's table, and for the health of table catalogs."""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from lakestream.api.catalog import Catalog, table_of
from lakestream.api.policy import TableCatalog
from lakestream.api.status import CatalogStatus, MaterializationState, MaterializationStatus
from lakestream.api.streams import Stream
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
    sa.Column("stream_id", sa.Text, primary_key=True),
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
_progress = msgspec.json.Decoder(Progress).decode


class LastAttempt(NamedTuple):
    """What the scheduler needs to know of a stream's last delivery attempt."""

    settings: str  # A digest of the settings that it saw.
    state: MaterializationState
    due: bool  # It is time for another, even if nothing has changed.


def load(connection: sa.Connection, stream_id: str) -> tuple[Progress | None, str]:
    """Reads a stream's progress, and the digest of the settings that it was saved under."""
    m = materializations.c
    row = connection.execute(sa.select(m.body, m.settings).where(m.stream_id == stream_id)).first()
    return (_progress(row.body), row.settings) if row else (None, "")


def progress_of(connection: sa.Connection, stream_ids: Collection[str]) -> dict[str, Progress]:
    m = materializations.c
    query = sa.select(m.stream_id, m.body).where(dialect.among(connection, m.stream_id, stream_ids))
    return {id_: _progress(body) for id_, body in connection.execute(query)}


def deferring(connection: sa.Connection) -> dict[str, Progress]:
    """Reads the progress of the streams that have an edit of their table's retention waiting."""
    m = materializations.c
    ids = connection.scalars(sa.select(m.stream_id).where(m.body.contains('"deferred":')))
    return progress_of(connection, ids.all())


def excesses(connection: sa.Connection, catalog: Catalog) -> dict[str, list[misfits.Excess]]:
    """Reads, by stream id, the shares of bad records and rescued values that call for a warning."""
    m, found = materializations.c, {}
    rows = connection.execute(
        sa.select(m.stream_id, m.body).where(m.body.contains('"faults":'))
    ).all()
    now_ms = dialect.now_ms(connection) if rows else 0
    for id_, body in rows:
        stream, progress = catalog.by_id.get(id_), _progress(body)
        if stream and (table := table_of(catalog, stream)) and table.full_name == progress.table:
            found[id_] = list(misfits.excesses(progress.recent, now_ms))
    return found


def save(
    connection: sa.Connection,
    lease: leases.Lease,
    stream_id: str,
    progress: Progress,
    settings: str,
    due: int,  # When to make the next attempt even if nothing changes.
    materialized: Mapping[int, int],
) -> None:
    """Stores the progress, under the lease, and the `materialized` offsets of these log ids."""
    leases.check(connection, lease)
    row = (stream_id, settings, progress.state.value, due, msgspec.json.encode(progress).decode())
    names = tuple(materializations.c.keys())
    dialect.put_rows(connection, materializations, names, [row], replace=True)
    logs.set_materialized(connection, materialized)


def forget(connection: sa.Connection, stream_ids: Collection[str]) -> None:
    gone = dialect.among(connection, materializations.c.stream_id, stream_ids)
    connection.execute(materializations.delete().where(gone))


def last_attempts(connection: sa.Connection) -> dict[str, LastAttempt]:
    m, now = materializations.c, dialect.now_ms(connection)
    rows = connection.execute(sa.select(m.stream_id, m.settings, m.state, m.due))
    return {
        id_: LastAttempt(settings, MaterializationState(state), due <= now)
        for id_, settings, state, due in rows
    }


def backlogs(connection: sa.Connection, log_ids: Collection[int], total: int) -> dict[int, int]:
    """Reads how many offsets each log's table lacks, if any. The cluster has `total` logs."""
    # Naming no log is cheapest, but brings a row for each one that has records and no table.
    named = log_ids if len(log_ids) < total * _NEARLY_ALL else None
    rows = logs.unmaterialized(connection, named).values()
    return {
        row.id: row.decided_offset - row.materialized_offset for row in rows if row.id in log_ids
    }


def lags(
    connection: sa.Connection,
    streams: Collection[Stream],
    known: Mapping[str, Progress] | None = None,
) -> dict[str, int]:
    """Reads the lag in seconds of each stream whose table lacks a record."""
    owners = {log_id: stream.id for stream in streams for log_id in stream.log_ids}
    rows = logs.unmaterialized(connection, owners).values()
    if not rows:
        return {}
    lacking = [scans.LogRange(row.id, row.materialized_offset, row.decided_offset) for row in rows]
    oldest: dict[str, int] = {}
    for log_id, time in scans.first_append_times(connection, lacking).items():
        oldest[owners[log_id]] = min(time, oldest.get(owners[log_id], time))
    if known is None:
        known = progress_of(connection, oldest)
    now = dialect.now_ms(connection)
    return {id_: lag_seconds(known.get(id_), time, now) for id_, time in oldest.items()}


def stream_statuses(
    connection: sa.Connection, catalog: Catalog, streams: Iterable[Stream]
) -> dict[str, MaterializationStatus]:
    """Reads the status of each stream's table, by stream id. One without a table is left out."""
    resolved = [(s, table) for s in streams if (table := table_of(catalog, s))]
    if not resolved:
        return {}
    known = progress_of(connection, [stream.id for stream, _ in resolved])
    behind = lags(connection, [stream for stream, _ in resolved], known)
    checked = _checks(connection, catalog)
    return {
        stream.id: status_of(
            table,
            known.get(stream.id),
            behind.get(stream.id),
            checked.get(table.catalog.name, CatalogCheck()),
            stream.redrives,
        )
        for stream, table in resolved
    }


def record_check(connection: sa.Connection, catalog: TableCatalog, failure: str) -> None:
    """Stores the result of a catalog's health check. `failure` is "" if it was reached."""
    row = (catalog.name, digest(catalog), failure, dialect.now_ms(connection))
    dialect.put_rows(connection, checks, tuple(checks.c.keys()), [row], replace=True)


def catalog_statuses(connection: sa.Connection, catalog: Catalog) -> dict[str, CatalogStatus]:
    """Reads the health of the table catalogs that were checked since they last changed."""
    found = _checks(connection, catalog)
    return {name: CatalogStatus(not check.failure, check.failure) for name, check in found.items()}


def _checks(connection: sa.Connection, catalog: Catalog) -> dict[str, CatalogCheck]:
    current = {name: digest(known) for name, known in catalog.table_catalogs.items()}
    valid = (r for r in connection.execute(sa.select(checks)) if current.get(r.name) == r.settings)
    return {r.name: CatalogCheck(r.failure, r.since) for r in valid}
