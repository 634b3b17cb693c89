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
from lakestream.tables.state import CatalogCheck, Progress, digest
from lakestream.tables.status import status_of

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


def save(
    connection: sa.Connection,
    lease: leases.Lease,
    stream_id: str,
    progress: Progress,
    settings: str,
    due: int,  # When to make the next attempt even if nothing changes.
    materialized: Mapping[int, int],
) -> None:
    """Stores the progress, under the lease, with the `materialized` offset of each log id."""
    leases.check(connection, lease)
    row = (stream_id, settings, progress.state.value, due, msgspec.json.encode(progress).decode())
    names = tuple(materializations.c.keys())
    dialect.put_rows(connection, materializations, names, [row], replace=True)
    logs.set_materialized(connection, materialized)


def forget(connection: sa.Connection, stream_ids: Collection[str]) -> None:
    gone = dialect.among(connection, materializations.c.stream_id, stream_ids)
    connection.execute(materializations.delete().where(gone))


def survey(connection: sa.Connection) -> tuple[dict[str, LastAttempt], dict[int, bool]]:
    """Reads each stream's last attempt and, for each log that has had records, whether compaction
    is ahead of its table."""
    m, log = materializations.c, schema.logs.c
    now = dialect.now_ms(connection)
    rows = connection.execute(sa.select(m.stream_id, m.settings, m.state, m.due))
    found = {
        id_: LastAttempt(settings, MaterializationState(state), due <= now)
        for id_, settings, state, due in rows
    }
    ahead = log.compacted_offset > log.materialized_offset
    written = connection.execute(sa.select(log.id, ahead).where(log.end_offset > 0))
    return found, {log_id: bool(behind) for log_id, behind in written}


def lags(connection: sa.Connection, log_ids: Collection[int]) -> dict[int, int]:
    """Reads, for each log whose table is behind, the age in seconds of its next record."""
    log, index = schema.logs.c, schema.log_index.c
    oldest = (
        sa.select(index.first_append_time)
        .where(index.log_id == log.id, index.end_offset > log.materialized_offset)
        .order_by(index.end_offset)
        .limit(1)
        .scalar_subquery()
    )
    query = sa.select(log.id, oldest).where(
        log.materialized_offset < log.end_offset, dialect.among(connection, log.id, log_ids)
    )
    rows = connection.execute(query).all()
    now = dialect.now_ms(connection)
    return {log_id: max(now - time, 0) // 1000 for log_id, time in rows if time is not None}


def stream_statuses(
    connection: sa.Connection, catalog: Catalog, streams: Iterable[Stream]
) -> dict[str, MaterializationStatus]:
    """Reads the status of each stream's table, by stream id. One without a table is left out."""
    resolved = [(s, table) for s in streams if (table := table_of(catalog, s))]
    if not resolved:
        return {}
    known = progress_of(connection, [stream.id for stream, _ in resolved])
    behind = lags(connection, [log_id for stream, _ in resolved for log_id in stream.log_ids])
    checked = _checks(connection, catalog)
    return {
        stream.id: status_of(
            table,
            known.get(stream.id),
            [behind[log_id] for log_id in stream.log_ids if log_id in behind],
            checked.get(table.catalog.name, CatalogCheck()),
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
