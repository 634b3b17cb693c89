"""Keeps the pins by which zero-copy tables hold compacted objects, which GC then spares.

Invariants:
- Pins change only in the transaction that moves their table's pointer, or in a recovery.
- An object is pinned only as it is published, or under its log's lock while the index names it. So
  an object that has lost its last reference never gains another.
- A pin lasts until every snapshot that has its file has expired.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from lakestream.api.errors import LakestreamError, LeaseLost
from lakestream.api.logs import IndexEntry, LogState, Tier
from lakestream.api.pins import Pin, PinnedLog
from lakestream.api.policy import TableIdentifier
from lakestream.api.units import INT64_MAX
from lakestream.metadata import dialect
from lakestream.metadata.cluster import leases
from lakestream.metadata.log import index, objects
from lakestream.metadata.log import rows as logs
from lakestream.metadata.schema import log_index, pins

_pin = pins.c
_OF_ENTRY = tuple(name for name in index.COLUMNS if name in _pin)
_OWN = ("partition_number", "plain_size", "min_offset", "max_offset", "min_timestamp", "shared")
_IS_CURRENT = _pin.dropped == 0


class NoLongerIndexed(LakestreamError):
    """A merge or a trim has come between the reading of the index and the pinning of an entry."""


class PinChange(NamedTuple):
    """The files that one snapshot adds to a table, and the keys of those that it drops."""

    lease: leases.Lease
    added: Sequence[Pin] = ()
    dropped: Collection[str] = ()


def of_table(connection: sa.Connection, table: TableIdentifier) -> list[Pin]:
    """Reads the files of the table's current snapshot, without their row groups."""
    return [pin for _, pin in _found(connection, _of(table), _IS_CURRENT)]


def of_log(
    connection: sa.Connection, log_id: int, start: int, end: int = INT64_MAX
) -> list[PinnedLog]:
    """Reads each table's current files among these offsets of the log, without their row groups."""
    tables: dict[TableIdentifier, list[Pin]] = defaultdict(list)
    among = _pin.log_id == log_id, _pin.end_offset > start, _pin.start_offset < end
    for table, pin in _found(connection, *among, _IS_CURRENT):
        tables[table].append(pin)
    return [PinnedLog(each) for each in tables.values()]


def entries(
    connection: sa.Connection, table: TableIdentifier, keys: Collection[str]
) -> list[IndexEntry]:
    """Reads these files of the table with their row groups, by offset."""
    chosen = _of(table), dialect.among(connection, _pin.object_key, keys)
    found = [pin.entry for _, pin in _found(connection, *chosen, groups=True)]
    if len(found) < len(keys):
        raise LeaseLost(f"another worker has changed the table {table.namespace}.{table.name}")
    return sorted(found, key=lambda entry: entry.start)


def unindexed(
    connection: sa.Connection, after: str, limit: int
) -> list[tuple[TableIdentifier, Pin]]:
    """Reads the pins of a page of the objects that only tables keep, by key."""
    alone = ~sa.exists().where(log_index.c.object_key == _pin.object_key)
    keys = sa.select(_pin.object_key).where(_pin.object_key > after, alone).distinct()
    page = keys.order_by(_pin.object_key).limit(limit)
    return _found(connection, _pin.object_key.in_(page), groups=True)


def naming(connection: sa.Connection, keys: Collection[str]) -> list[tuple[TableIdentifier, Pin]]:
    """Reads the pins of these objects, of any table and snapshot."""
    return _found(connection, dialect.among(connection, _pin.object_key, keys))


def apply(
    connection: sa.Connection, table: TableIdentifier, change: PinChange, sequence: int
) -> None:
    """Makes the change of the snapshot with this sequence number."""
    leases.check(connection, change.lease)
    written = {pin.key for pin in change.added if not pin.shared}
    if late := written - objects.publish(connection, written, dialect.now_ms(connection)):
        raise LeaseLost(f"object {min(late)} took so long that it was given up")
    if change.dropped:
        chosen = dialect.among(connection, _pin.object_key, change.dropped)
        connection.execute(pins.update().where(_of(table), chosen).values(dropped=sequence))
    # A rebuild takes files again, and their one pin then serves the earlier snapshots too.
    columns = ("table_namespace", "table_name", "dropped", *_OF_ENTRY, *_OWN)
    rows = [(table.namespace, table.name, 0, *_row_of(pin)) for pin in change.added]
    dialect.put_rows(connection, pins, columns, rows, replace=True)
    _check_indexed(connection, [pin for pin in change.added if pin.shared])


def drop_all(connection: sa.Connection, table: TableIdentifier, sequence: int) -> None:
    """Notes that the snapshot with this sequence number has none of the table's pinned files."""
    connection.execute(pins.update().where(_of(table), _IS_CURRENT).values(dropped=sequence))


def release(connection: sa.Connection, table: TableIdentifier, oldest_sequence: int) -> None:
    """Removes the pins that no snapshot from this one on has."""
    unused = ~_IS_CURRENT, _pin.dropped <= oldest_sequence
    connection.execute(pins.delete().where(_of(table), *unused))


def forget(connection: sa.Connection, table: TableIdentifier) -> None:
    connection.execute(pins.delete().where(_of(table)))


def repoint(connection: sa.Connection, key: str, copy: str) -> None:
    """Pins an object's copy in its place. The rows are new, since the journal goes by their key."""
    named = _pin.object_key == key
    columns = (sa.literal(copy) if column is _pin.object_key else column for column in _pin)
    connection.execute(pins.insert().from_select(_pin.keys(), sa.select(*columns).where(named)))
    connection.execute(pins.delete().where(named))


def _check_indexed(connection: sa.Connection, added: Sequence[Pin]) -> None:
    """It comes last in its transaction, since appends wait for the logs' locks."""
    if not added:
        return
    rows = logs.lock(connection, {pin.entry.log_id for pin in added}).values()
    live = {row.id for row in rows if row.state != LogState.PURGED}
    key, keys = log_index.c.object_key, [pin.key for pin in added if pin.entry.log_id in live]
    found = connection.scalars(sa.select(key).where(dialect.among(connection, key, keys)))
    if gone := {pin.key for pin in added} - set(found):
        raise NoLongerIndexed(f"object {min(gone)} has left the index")


def _of(table: TableIdentifier) -> sa.ColumnElement[bool]:
    return (_pin.table_namespace == table.namespace) & (_pin.table_name == table.name)


def _row_of(pin: Pin) -> tuple[Any, ...]:
    entry = dict(zip(index.COLUMNS, index.row_of(pin.entry), strict=True))
    return (*(entry[name] for name in _OF_ENTRY), *pin[1:])


def _found(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool], groups: bool = False
) -> list[tuple[TableIdentifier, Pin]]:
    given: dict[str, Any] = {"tier": sa.literal(int(Tier.PARQUET))}
    given |= {name: _pin[name] for name in _OF_ENTRY if groups or name != "row_groups"}
    entry = (given.get(name, sa.null()).label(name) for name in index.COLUMNS)
    query = sa.select(_pin.table_namespace, _pin.table_name, *_pin[_OWN], *entry)
    first = 2 + len(_OWN)
    return [
        (TableIdentifier(*row[:2]), Pin(index.entry_of(row[first:]), *row[2:first]))
        for row in connection.execute(query.where(*conditions).order_by(_pin.object_key))
    ]
