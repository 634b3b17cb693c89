"""What the compactor remembers of each stream's table, and the status that follows from it.

A table's own commit is the truth about the offsets it holds. The copy here tells a table that went
back or vanished from a new one, and holds the start while there is no table.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument
from lakestream.api.policy import CatalogType, TableCatalog, TableRetention
from lakestream.api.resolution import Resolution
from lakestream.api.status import CatalogStatus, MaterializationState, MaterializationStatus
from lakestream.api.streams import Stream
from lakestream.api.values import Value
from lakestream.metadata import dialect
from lakestream.metadata import schema as tables
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import rows as logs

State = MaterializationState

materializations = sa.Table(
    "materializations",
    tables.SCHEMA,
    sa.Column("stream_id", sa.Text, primary_key=True),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("due", sa.BigInteger, nullable=False),
    sa.Column("body", sa.Text, nullable=False),
)
checks = sa.Table(
    "table_catalog_checks",
    tables.SCHEMA,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("settings", sa.Text, nullable=False),
    sa.Column("failure", sa.Text, nullable=False),
    sa.Column("since", sa.BigInteger, nullable=False),
)


class RecordKeys(Value, frozen=True):
    """What a stream's Debezium events have shown of their record keys."""

    shared: bool = False  # Several rows have one key, so it names none of them.
    # The changes of key of which the table has one half: see `tables.key_changes`.
    awaited: dict[str, tuple[str, ...] | None] = {}


class PendingBlock(Value, frozen=True):
    """A block whose commit has begun. Whoever finds it finishes exactly this block."""

    start: dict[int, int]
    end: dict[int, int]
    version: int
    dead_letters: int = 0
    skipped: int = 0
    missed: int = 0
    gap: str = ""
    record_keys: RecordKeys = RecordKeys()


class DeferredRetention(Value, frozen=True):
    """An edit of a table's retention that deletes more, while it waits for the grace period."""

    wanted: TableRetention
    until_ms: int
    stream_version: int  # With another, the policy may have gone and come back meanwhile.
    rows: int | None = None  # That it will delete, once they have been counted.


class Progress(Value, frozen=True):
    table: str
    target: str  # A digest of where the table is. With another, all of this starts afresh.
    rebuild_token: str = ""
    token_level: int = 0  # Who gives that token: 0 the cluster, 1 the namespace, 2 the stream.
    inheriting: bool = False  # The table is yet to take a token that asks for no rebuild.
    generation: str = ""  # Of the table, once there has been one.
    key: tuple[str, ...] = ()
    start_rule: str = ""
    origin: dict[int, int] = {}  # Where to go on from while the table holds no offsets.
    offsets: dict[int, int] = {}
    # The offsets under a former target that may be this same table, until the table is opened.
    hold: dict[int, int] = {}
    pending: PendingBlock | None = None
    version: int = 0
    state: State = State.PENDING
    message: str = ""
    stopped_at_record: bool = False  # It is SUSPENDED at a record that the table must not pass.
    dead_letters: int = 0
    skipped: int = 0
    missed: int = 0
    gap: str = ""
    last_commit_ms: int | None = None
    first: dict[int, int] = {}  # The table has nothing from below these offsets.
    # The progress under the last token, until the rebuild has emptied the table.
    superseded: "Progress | None" = None
    rebuild_refused: bool = False
    declared_rule: str = ""  # The start rule of the last visit, which need not have counted.
    retention: TableRetention | None = None  # As it was last applied.
    deferred: DeferredRetention | None = None
    record_keys: RecordKeys = RecordKeys()


class LastAttempt(NamedTuple):
    settings: str  # A digest of the settings that it saw.
    state: State
    due: bool


def digest(*values: object) -> str:
    plain = msgspec.to_builtins(values, str_keys=True)
    return hashlib.sha256(msgspec.json.encode(plain, order="sorted")).hexdigest()[:32]


def table_of(catalog: Catalog, stream: Stream) -> Resolution | None:
    """None if the stream has no table. A name that cannot be derived is the policy's problem."""
    try:
        resolution = catalog.resolve(stream)
    except InvalidArgument:
        return None
    return None if resolution is None or resolution.catalog.type == CatalogType.NONE else resolution


def load(connection: sa.Connection, stream_id: str) -> tuple[Progress | None, str]:
    """Reads a stream's progress, and the digest of the settings that it was saved under."""
    m = materializations.c
    row = connection.execute(sa.select(m.body, m.settings).where(m.stream_id == stream_id)).first()
    progress = msgspec.json.decode(row.body, type=Progress) if row else None
    return progress, row.settings if row else ""


def progress_of(connection: sa.Connection, stream_ids: Collection[str]) -> dict[str, Progress]:
    m = materializations.c
    query = sa.select(m.stream_id, m.body).where(dialect.among(connection, m.stream_id, stream_ids))
    return {
        id_: msgspec.json.decode(body, type=Progress) for id_, body in connection.execute(query)
    }


def deferring(connection: sa.Connection) -> dict[str, Progress]:
    """The progress of the streams that have an edit of their table's retention waiting."""
    m = materializations.c
    ids = connection.scalars(sa.select(m.stream_id).where(m.body.contains('"deferred":')))
    return progress_of(connection, ids.all())


def save(
    connection: sa.Connection,
    lease: leases.Lease,
    stream_id: str,
    progress: Progress,
    settings: str,
    due: int,
    materialized: Mapping[int, int],
) -> None:
    """`due` is when to look again though nothing changed; `materialized` is by log id."""
    leases.check(connection, lease)
    row = (stream_id, settings, progress.state.value, due, msgspec.json.encode(progress).decode())
    names = tuple(materializations.c.keys())
    dialect.put_rows(connection, materializations, names, [row], replace=True)
    logs.set_materialized(connection, materialized)


def forget(connection: sa.Connection, stream_ids: Collection[str]) -> None:
    gone = dialect.among(connection, materializations.c.stream_id, stream_ids)
    connection.execute(materializations.delete().where(gone))


def survey(connection: sa.Connection) -> tuple[dict[str, LastAttempt], dict[int, bool]]:
    """The last visit of each stream; and of each log that has had records, whether compaction is
    ahead of its table."""
    m, log = materializations.c, tables.logs.c
    now = dialect.now_ms(connection)
    visits = connection.execute(sa.select(m.stream_id, m.settings, m.state, m.due))
    found = {
        id_: LastAttempt(settings, State(state), due <= now) for id_, settings, state, due in visits
    }
    ahead = log.compacted_offset > log.materialized_offset
    written = connection.execute(sa.select(log.id, ahead).where(log.end_offset > 0))
    return found, {log_id: bool(behind) for log_id, behind in written}


def lags(connection: sa.Connection, log_ids: Collection[int]) -> dict[int, int]:
    """For each log that its table is behind, the seconds since the next record was appended."""
    log, index = tables.logs.c, tables.log_index.c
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
    """By stream id. A stream that has no table is left out."""
    resolved = [(s, table) for s in streams if (table := table_of(catalog, s))]
    if not resolved:
        return {}
    known = progress_of(connection, [stream.id for stream, _ in resolved])
    behind = lags(connection, [log_id for stream, _ in resolved for log_id in stream.log_ids])
    checked = _checks(connection, catalog)
    return {
        stream.id: _status(
            table,
            known.get(stream.id),
            [behind[log_id] for log_id in stream.log_ids if log_id in behind],
            checked.get(table.catalog.name, ("", 0)),
        )
        for stream, table in resolved
    }


def record_check(connection: sa.Connection, catalog: TableCatalog, failure: str) -> None:
    """Stores the result of a catalog's health check. `failure` is "" if it was reached."""
    row = (catalog.name, digest(catalog), failure, dialect.now_ms(connection))
    dialect.put_rows(connection, checks, tuple(checks.c.keys()), [row], replace=True)


def catalog_statuses(connection: sa.Connection, catalog: Catalog) -> dict[str, CatalogStatus]:
    """By name. A catalog that has not been checked since it last changed is left out."""
    return {
        name: CatalogStatus(not failure, failure)
        for name, (failure, _) in _checks(connection, catalog).items()
    }


def _checks(connection: sa.Connection, catalog: Catalog) -> dict[str, tuple[str, int]]:
    current = {name: digest(known) for name, known in catalog.table_catalogs.items()}
    rows = connection.execute(sa.select(checks))
    return {r.name: (r.failure, r.since) for r in rows if current.get(r.name) == r.settings}


def _status(
    table: Resolution, progress: Progress | None, behind: list[int], check: tuple[str, int]
) -> MaterializationStatus:
    if progress is None or progress.table != table.full_name:
        paused = table.policy.framework and table.policy.framework.paused
        progress = Progress(table.full_name, "", state=State.PAUSED if paused else State.PENDING)
    state, message = progress.state, progress.message
    failure, since = check
    # An idle stream does not touch its catalog, so it would not notice by itself.
    untried = (progress.last_commit_ms or 0) <= since and not table.policy.connection_overrides
    if failure and untried and state in (State.PENDING, State.RUNNING):
        state, message = State.DEGRADED, failure
    if state == State.PENDING and not message:
        message = "the table is made with the first record"
    waiting = behind and state not in (State.PENDING, State.RUNNING)
    notes = (message, "retention and key compaction wait for the table" * bool(waiting))
    return MaterializationStatus(
        state=state,
        table=table.full_name,
        lag_seconds=max(behind, default=0),
        dead_letters=progress.dead_letters,
        skipped=progress.skipped,
        last_commit_ms=progress.last_commit_ms,
        message="; ".join(note for note in (*notes, progress.gap) if note),
        missed=progress.missed,
        rebuild_refused=progress.rebuild_refused and state == State.SUSPENDED,
    )
