"""Keeps the one row that names the cluster and holds its counters.

The watermark, unrelated to Kafka's, is a counter that is copied to the object store's marker,
`cluster.json`. A database whose watermark is below the marker's has been restored from a backup.
"""

from typing import NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import FormatTooNew, StoresNotPaired
from lakestream.metadata import dialect, migrations, primary_keys, servers
from lakestream.metadata.journal import triggers
from lakestream.metadata.schema import cluster

# The newest format of a cluster that this release reads. Each kind of object has its own number.
FORMAT = 2
# What a recovery adds to each counter: more than can be issued between two writes of the marker.
LEAP = 10_000_000


class Identity(NamedTuple):
    """What the database and the marker must agree on."""

    cluster_id: str
    format: int
    watermark: int


class ClusterRow(NamedTuple):
    """The cluster's row, and when and on which server it was read."""

    identity: Identity
    catalog_version: int
    next_log_id: int
    next_producer_id: int
    now: int
    server: str


def check_identity(found: Identity | None, expected: Identity) -> None:
    """Raises unless the database (`found`) holds the expected cluster and is not behind it."""
    if found is None:
        raise StoresNotPaired(
            f"the database is empty, but the object store belongs to cluster {expected.cluster_id}:"
            " use that cluster's database, or choose an empty storage prefix; if that database is"
            " lost, run `lakestream recover`"
        )
    if found.cluster_id != expected.cluster_id:
        raise StoresNotPaired(
            f"the database belongs to cluster {found.cluster_id}, but the object store to cluster "
            f"{expected.cluster_id}: correct the metadata URL or the storage URL"
        )
    check_format(max(found.format, expected.format), FORMAT, "this cluster")
    if expected.watermark - found.watermark > LEAP // 2:
        raise StoresNotPaired(
            "the database is behind the object store, where a recovery has fenced it off: use the "
            "database that was recovered or, if there is none, run `lakestream recover`"
        )
    if found.watermark < expected.watermark:
        raise StoresNotPaired(
            f"the database is behind the object store (watermark {found.watermark}, not "
            f"{expected.watermark}), as after a restore: run `lakestream recover`"
        )


def check_format(found: int, newest: int, of: str) -> None:
    if found > newest:
        raise FormatTooNew(
            f"{of} has format {found}, and this release reads up to {newest}: upgrade Lakestream"
        )


def load(connection: sa.Connection) -> ClusterRow | None:
    now, server = dialect.now(connection).label("now"), servers.name(connection).label("server")
    row = connection.execute(sa.select(cluster, now, server)).first()
    if row is None:
        return None
    identity = Identity(row.cluster_id, row.format, row.watermark)
    counters = row.catalog_version, row.next_log_id, row.next_producer_id
    return ClusterRow(identity, *counters, row.now, row.server)


def load_checked(connection: sa.Connection, expected: Identity) -> ClusterRow:
    row = load(connection)
    check_identity(row.identity if row else None, expected)
    assert row
    servers.confirm(connection, row.server)
    return row


def inspect(connection: sa.Connection) -> tuple[ClusterRow | None, bool]:
    """Returns the row, if the database has one yet, and whether its schema is up to date."""
    revision = migrations.revision(connection)
    return load(connection) if revision else None, revision >= migrations.NEWEST


def initialise(connection: sa.Connection, cluster_id: str) -> ClusterRow:
    migrations.migrate(connection)
    connection.execute(
        dialect.insert(connection, cluster)
        .values(id=1, cluster_id=cluster_id, format=FORMAT, next_log_id=1, next_producer_id=1)
        .on_conflict_do_nothing()
    )
    row = advance(connection)
    if row.identity.format >= primary_keys.FORMAT:
        primary_keys.extend(connection)
    if row.identity.format >= triggers.FORMAT:
        triggers.install(connection)
    return row


def raise_watermark(connection: sa.Connection, unless_past: int | None) -> ClusterRow | None:
    """Adds one to the watermark, or returns None if it is already past `unless_past`."""
    statement = cluster.update().values(watermark=cluster.c.watermark + 1)
    if unless_past is not None:
        statement = statement.where(cluster.c.watermark <= unless_past)
    return load(connection) if connection.execute(statement).rowcount else None


def advance(connection: sa.Connection, /, **steps: int) -> ClusterRow:
    """Adds to the named counters."""
    if steps:
        connection.execute(cluster.update().values({n: cluster.c[n] + steps[n] for n in steps}))
    row = load(connection)
    assert row
    return row
