"""The built-in Iceberg catalog's rows: for each table, the key of its current metadata file.

Brokers import this module, so neither it nor its package's `__init__` may import PyIceberg.
"""

from typing import NamedTuple

import sqlalchemy as sa

from lakestream.metadata.dialect import insert
from lakestream.metadata.schema import SCHEMA

# The name `iceberg_tables` is left free, since an external SQL catalog may share the database.
pointers = sa.Table(
    "iceberg_pointers",
    SCHEMA,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("metadata_key", sa.Text, nullable=False),
    sa.Column("stream_namespace", sa.Text, nullable=False),
    sa.Column("topic", sa.Text, nullable=False),
)


class Pointer(NamedTuple):
    """A table's entry in the built-in catalog."""

    namespace: str
    name: str
    metadata_key: str
    # The stream whose records the table holds. Its access rules decide who may read the table.
    stream_namespace: str
    topic: str


def _named(namespace: str, name: str) -> sa.ColumnElement[bool]:
    return (pointers.c.namespace == namespace) & (pointers.c.name == name)


def find(connection: sa.Connection, namespace: str, name: str) -> Pointer | None:
    row = connection.execute(sa.select(pointers).where(_named(namespace, name))).first()
    return Pointer(*row) if row else None


def listed(connection: sa.Connection, namespace: str | None = None) -> list[Pointer]:
    query = sa.select(pointers).order_by(pointers.c.namespace, pointers.c.name)
    if namespace is not None:
        query = query.where(pointers.c.namespace == namespace)
    return [Pointer(*row) for row in connection.execute(query)]


def create(connection: sa.Connection, pointer: Pointer) -> bool:
    """Add a table's entry. Returns False if the name is taken."""
    statement = insert(connection, pointers).values(pointer._asdict()).on_conflict_do_nothing()
    return connection.execute(statement.returning(pointers.c.name)).first() is not None


def swap(connection: sa.Connection, expected_key: str, pointer: Pointer) -> bool:
    """Point a table at new metadata. Returns False if it is gone or has left `expected_key`."""
    current = _named(pointer.namespace, pointer.name) & (pointers.c.metadata_key == expected_key)
    statement = pointers.update().where(current).values(pointer._asdict())
    return connection.execute(statement).rowcount > 0
