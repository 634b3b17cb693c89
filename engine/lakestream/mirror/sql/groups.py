"""Stores a source group's offsets, in each topic until the group joins or commits here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
) -> set[str]:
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
    own = offsets.c.group_name == name, offsets.c.connection_id != _COPIED
    committed_here = set(connection.scalars(sa.select(offsets.c.log_id).where(*own)))
    left = {
        topic
        for topic, each in topics.items()
        if in_use is None or topic in in_use or not committed_here.isdisjoint(each.log_ids)
    }
    new = {i: c for topic in topics.keys() - left for i, c in topics[topic].committed.items()}
    fresh = offsets.c.group_name == name, offsets.c.committed_at > now - _RENEWAL_MS
    stored = sa.select(*offsets.c["log_id", "position", "note"]).where(*fresh)
    for log_id, position, note in connection.execute(stored):
        if log_id in new and (new[log_id].offset, new[log_id].metadata.encode()) == (
            position,
            note,
        ):
            del new[log_id]
    rows = [
        (name, log.id, new[log.id].offset, -1, new[log.id].metadata.encode())
        for log in logs.lock(connection, new).values()
        if log.state == LogState.MIRRORING
    ]
    timed = [(*row, now, RETENTION_MS, _COPIED) for row in rows]
    dialect.put_rows(connection, offsets, tuple(offsets.c.keys()), timed, replace=True)
    return left
