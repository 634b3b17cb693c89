"""Switches logs between a mirror and producers, and keeps what each mirror last reported.

A log is mirroring or writable, never both. It changes in the transaction that edits its stream's
origin, under the lock that a commit of appends and a mirror's publication both take.
"""

from collections.abc import Collection

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace

from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import TopicHasRecords
from lakestream.api.logs import LogState
from lakestream.api.mirrors import NO_MIRROR_PROCESS, MirrorStatus
from lakestream.api.streams import Stream
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import mirror_statuses

MAX_STATUS_AGE_MS = 30_000

_offsets = sa.table(
    "group_offsets", sa.column("log_id", sa.BigInteger), sa.column("position", sa.BigInteger)
)


def follow_edit(connection: sa.Connection, base: Catalog, draft: Draft) -> None:
    """Gives the logs the state that the edited streams call for. Raises `TopicHasRecords`."""
    switched: list[tuple[Stream | None, Stream]] = []
    for (kind, key), new in draft.changes.items():
        if kind == "mirrors" and new is None:
            connection.execute(mirror_statuses.delete().where(mirror_statuses.c.name == key))
        if isinstance(new, Stream) and _mirrored(old := base.streams.get(key)) != _mirrored(new):
            switched.append((old, new))
    rows = logs.lock(connection, [log_id for _, new in switched for log_id in new.log_ids])
    for old, new in switched:
        own = [rows[log_id] for log_id in new.log_ids]
        if new.is_mirroring:
            _take(connection, old, new, own)
        else:
            _release(connection, draft, new, own)


def has_own_records(stream: Stream | None, rows: Collection[logs.LogRow]) -> bool:
    """Whether a log that no mirror is filling has been written to, or fenced, since one did."""
    copied = dict(enumerate(stream.origin.ends)) if stream and stream.origin else {}
    return any(
        (row.state, row.end_offset) != (LogState.OPEN, copied.get(partition, 0))
        for partition, row in enumerate(rows)
    )


def _mirrored(stream: Stream | None) -> tuple[int, ...]:
    return stream.log_ids if stream and stream.is_mirroring else ()


def _take(
    connection: sa.Connection, old: Stream | None, new: Stream, rows: list[logs.LogRow]
) -> None:
    if not (old and old.is_mirroring) and has_own_records(old, rows):
        raise TopicHasRecords(f"topic {new.logical_name} has records of its own")
    taken = [r._replace(state=int(LogState.MIRRORING)) for r in rows if r.state == LogState.OPEN]
    logs.save(connection, taken, "state")


def _release(
    connection: sa.Connection, draft: Draft, stream: Stream, rows: list[logs.LogRow]
) -> None:
    assert stream.origin
    logs.close(connection, stream.log_ids, LogState.OPEN)
    ends = tuple(row.end_offset for row in rows)
    draft.update_stream(stream, origin=replace(stream.origin, ends=ends))
    # The offsets from here on go to new records, which a group that was further has not read.
    highest = sa.select(_offsets.c.log_id, sa.func.max(_offsets.c.position))
    own = dialect.among(connection, _offsets.c.log_id, stream.log_ids)
    furthest = dict(connection.execute(highest.where(own).group_by(_offsets.c.log_id)).all())
    for row in rows:
        if furthest.get(row.id, 0) > row.end_offset:
            ahead = _offsets.c.log_id == row.id, _offsets.c.position > row.end_offset
            connection.execute(_offsets.update().where(*ahead).values(position=row.end_offset))


def report(connection: sa.Connection, lease: leases.Lease, name: str, status: MirrorStatus) -> None:
    leases.check(connection, lease)
    row = name, dialect.now_ms(connection), msgspec.json.encode(status).decode()
    dialect.put_rows(
        connection, mirror_statuses, ("name", "reported_at", "body"), [row], replace=True
    )


def statuses(connection: sa.Connection, names: Collection[str]) -> dict[str, MirrorStatus]:
    """Returns a status for each of the mirrors."""
    found = dict.fromkeys(names, MirrorStatus(message=NO_MIRROR_PROCESS))
    if not found:
        return found
    now = dialect.now_ms(connection)
    query = mirror_statuses.select().where(dialect.among(connection, mirror_statuses.c.name, names))
    for name, reported_at, body in connection.execute(query):
        found[name] = msgspec.json.decode(body, type=MirrorStatus)
        if now - reported_at > MAX_STATUS_AGE_MS:
            found[name] = replace(found[name], running=False, message=NO_MIRROR_PROCESS)
    return found
