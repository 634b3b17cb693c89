"""Frees a database from an object store in which its cluster has stored nothing."""

import uuid

import sqlalchemy as sa

from lakestream.metadata import schema as tables
from lakestream.metadata.cluster import owner as ownership
from lakestream.metadata.cluster import processes
from lakestream.tables.sinks.iceberg.sql import pointers


def unpair(connection: sa.Connection, cluster_id: str, owner: str) -> bool:
    """Returns whether it did. The cluster must be `owner`'s, and none of its processes may run.

    The cluster gets a new id, so that the marker in the store that it leaves no longer fits it.
    """
    stored = (
        sa.exists().where(tables.logs.c.end_offset > 0),
        sa.exists().select_from(tables.objects),
        sa.exists().select_from(pointers),
    )
    if ownership.holder(connection) != owner or processes.live(connection):
        return False
    unused = tables.cluster.update().where(
        tables.cluster.c.cluster_id == cluster_id, *(~each for each in stored)
    )
    return connection.execute(unused.values(cluster_id=uuid.uuid4().hex, watermark=0)).rowcount > 0
