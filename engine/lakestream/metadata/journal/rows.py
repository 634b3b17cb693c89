"""Reads journalled rows in pages of bounded size: those that have changed, or all of a table."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from lakestream.api.units import MIB
from lakestream.metadata import dialect, servers
from lakestream.metadata.journal import position
from lakestream.metadata.journal.position import Cut, Position
from lakestream.metadata.journal.tables import JOURNALLED, Key, Page
from lakestream.metadata.schema import journal_outbox as outbox

Take = Callable[[Page], None]
Place = tuple[str, Key]  # A table, and the last key that was read of it.

_NAMES = list(JOURNALLED)
START: Place = _NAMES[0], ()
_PAGE_ROWS = 2000
_PAGE_BYTES = 2 * MIB
_FIRST_RUNNING = "SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint"
_BEGAN = sa.literal_column(
    "floor(extract(epoch FROM transaction_timestamp()) * 1000)::bigint", sa.BigInteger
)
_decode_keys = msgspec.json.Decoder(list[tuple[Any, ...]]).decode

# The server fetches a large value only if its row is sent.
_BY_KEY = """
SELECT * FROM (
    SELECT wanted.ordinality, sum({size}) OVER (ORDER BY wanted.ordinality) AS filled, found.*
    FROM json_populate_recordset(NULL::{name}, %s::json) WITH ORDINALITY AS wanted,
    LATERAL (SELECT * FROM {name} WHERE {matches} {newest} LIMIT 1) AS found
) AS found WHERE filled - ({size}) < {limit} ORDER BY ordinality
"""
_BY_KEY_ON_SQLITE = """
SELECT wanted.key + 1, {size}, found.* FROM json_each(?) AS wanted CROSS JOIN {name} AS found
WHERE {matches}
"""


def cut(connection: sa.Connection, begin: Callable[[], Take]) -> tuple[Position, Cut]:
    """Reads every row that has changed since the last cut. It needs one snapshot.

    `begin` discards the pages of an earlier try, and gives the function that takes this one's.
    """
    take = begin()
    # The time must not be later than the snapshot, which SQLite takes at the first table read.
    began = _BEGAN if dialect.is_postgresql(connection) else dialect.now(connection)
    now, server = connection.execute(sa.select(began, servers.name(connection))).one()
    before = position.load(connection)
    first = 0
    if dialect.is_postgresql(connection):
        first = connection.exec_driver_sql(_FIRST_RUNNING).scalar_one()
    changed: dict[str, set[Key]] = defaultdict(set)
    txns: set[int] = set()
    query = sa.select(*outbox.c["txn", "name", "keys"]).where(position.unshipped(connection))
    for txn, name, keys in connection.execute(query.execution_options(yield_per=_PAGE_ROWS)):
        txns.add(txn)
        changed[name].update(_decode_keys(keys))
    for name in changed:
        for page in _pages(connection, name, sorted(changed[name])):
            take(page)
    return before, Cut(before.cut + 1, secrets.randbits(63), now, server, txns, first)


def following(connection: sa.Connection, place: Place, take: Take) -> Place | None:
    """Gives `take` the next rows of all tables. Returns where to go on, or None at the end."""
    first, after = place
    for name in _NAMES[_NAMES.index(first) :]:
        key: list[sa.ColumnClause[Any]] = [sa.column(column) for column in JOURNALLED[name].key]
        query = sa.select(*key).select_from(sa.table(name)).order_by(*key).limit(_PAGE_ROWS)
        if after and name == first:
            query = query.where(sa.tuple_(*key) > sa.tuple_(*after))
        keys = [tuple(row) for row in connection.execute(query)]
        for page in _pages(connection, name, keys):
            take(page)
        if len(keys) == _PAGE_ROWS:
            return name, keys[-1]
    return None


def _pages(connection: sa.Connection, name: str, keys: Sequence[Key]) -> Iterator[Page]:
    done = 0
    while wanted := keys[done : done + _PAGE_ROWS]:
        columns, found, is_full = _look_up(connection, name, wanted)
        count = max(found) if is_full else len(wanted)
        gone = [key for place, key in enumerate(wanted[:count], 1) if place not in found]
        yield Page(name, columns, list(found.values()), gone)
        done += count


def _look_up(
    connection: sa.Connection, name: str, keys: Sequence[Key]
) -> tuple[list[str], dict[int, Sequence[Any]], bool]:
    """The columns, the rows by their key's place from 1, and whether they filled a page early."""
    table, on_postgresql = JOURNALLED[name], dialect.is_postgresql(connection)
    length = "octet_length" if on_postgresql else "length"
    size = " + ".join(f'coalesce({length}(found."{c}"), 0)' for c in table.bulky) or "0"
    wanted: Sequence[object] = keys
    if on_postgresql:
        matches = " AND ".join(f'"{c}" = wanted."{c}"' for c in table.key)
        newest = f"ORDER BY {table.newest} DESC" if table.newest else ""
        query = _BY_KEY.format(
            name=name, size=size, matches=matches, newest=newest, limit=_PAGE_BYTES
        )
        wanted = [dict(zip(table.key, key, strict=True)) for key in keys]
    else:
        parts = (
            f"found.\"{c}\" = json_extract(wanted.value, '$[{i}]')" for i, c in enumerate(table.key)
        )
        query = _BY_KEY_ON_SQLITE.format(name=name, size=size, matches=" AND ".join(parts))
    found: dict[int, Sequence[Any]] = {}
    filled = 0
    with connection.exec_driver_sql(query, (msgspec.json.encode(wanted).decode(),)) as result:
        for row in result.all() if on_postgresql else result:
            found[row[0]] = row[2:]
            filled = row[1] if on_postgresql else filled + row[1]
            if filled >= _PAGE_BYTES:
                break
        return list(result.keys())[2:], found, filled >= _PAGE_BYTES
