"""Stores a source group's offsets, in each topic until the group joins or commits here."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import InvalidArgument
from lakestream.api.logs import LogState
from lakestream.api.overview import GroupState
from lakestream.groups import classic
from lakestream.groups.offsets import RETENTION_MS, Committed
from lakestream.groups.sql import groups as group_rows
from lakestream.groups.sql.groups import offsets
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import rows as logs

_COPIED = -1  # In place of the id of the connection that committed the offset.
_RENEWAL_MS = 3_600_000  # An offset that has not moved is then stored again, or it would expire.


class Use(Enum):
    """What a group has done in a topic here, which ends the copying of its offsets."""

    READING = auto()  # It has members that subscribe to it.
    COMMITTED = auto()  # It has none now, but has committed.
    BEHIND = auto()  # The same, and in some partition it is further at the source.


class TopicOffsets(NamedTuple):
    """A group's offsets in one mirrored topic."""

    log_ids: Sequence[int]  # All of the topic's.
    committed: Mapping[int, Committed]  # By log id.


def store(
    connection: sa.Connection,
    lease: leases.Lease,
    name: str,
    namespace: str,
    topics: Mapping[str, TopicOffsets],
) -> dict[str, Use]:
    """Stores the offsets that have moved or aged. Returns the topics that it left."""
    leases.check(connection, lease)
    now = dialect.now_ms(connection)
    group, revision = group_rows.load(connection, name, lock=True)
    if revision is None:
        if group_rows.is_full(connection, namespace):
            limit = classic.MAX_GROUPS_OF_NAMESPACE
            raise InvalidArgument(f"group {name} is not copied: a namespace has at most {limit}")
        group_rows.create_empty(connection, name, namespace, now)
        group, _ = group_rows.load(connection, name, lock=True)
    if group.namespace != namespace:
        raise InvalidArgument(f"group {name} is not copied: here it belongs to another namespace")
    in_use = set() if group.state is GroupState.EMPTY else group.subscribed_topics()
    query = offsets.select().where(offsets.c.group_name == name)
    stored = {row.log_id: row for row in connection.execute(query)}
    left: dict[str, Use] = {}
    new: dict[int, Committed] = {}
    for topic, (log_ids, committed) in topics.items():
        if in_use is None or topic in in_use:
            left[topic] = Use.READING
        elif any(stored[i].connection_id != _COPIED for i in log_ids if i in stored):
            lags = any(
                i not in stored or stored[i].position < c.offset for i, c in committed.items()
            )
            left[topic] = Use.BEHIND if lags else Use.COMMITTED
        else:
            new |= {i: c for i, c in committed.items() if not _is_fresh(stored.get(i), c, now)}
    rows = [
        (name, log.id, new[log.id].offset, -1, new[log.id].metadata.encode())
        for log in logs.lock(connection, new).values()
        if log.state == LogState.MIRRORING
    ]
    timed = [(*row, now, RETENTION_MS, _COPIED) for row in rows]
    dialect.put_rows(connection, offsets, tuple(offsets.c.keys()), timed, replace=True)
    return left


def _is_fresh(row: sa.Row[Any] | None, copied: Committed, now: int) -> bool:
    if row is None or row.committed_at <= now - _RENEWAL_MS:
        return False
    return bool(row.position == copied.offset and row.note == copied.metadata.encode())
