"""Applies row retention to a keyed table, with mutations.

A TTL cannot do it. The server applies one part by part, so it may remove a key's newest version, or
its deletion, while an earlier version remains, and FINAL then shows that one again.
"""

from collections.abc import Sequence

from lakestream.tables.sinks.clickhouse import types
from lakestream.tables.sinks.clickhouse.ddl import VERSION
from lakestream.tables.sinks.clickhouse.server import Server, literal
from lakestream.tables.toolkit.columns import TIMESTAMP
from lakestream.tables.toolkit.files import DAY_MS


def period_ms(retention_ms: int) -> int:
    """Return the step in which the cutoff moves. Each step rewrites the parts that it touches."""
    return max(1, min(retention_ms // 10, DAY_MS))


def older_than(timestamp_ms: int) -> str:
    return f"{TIMESTAMP} < fromUnixTimestamp64Milli(toInt64({timestamp_ms:d}))"


def is_past(server: Server, ttl: str, timestamp_ms: int, declared: str) -> bool:
    """Return whether a row of this time has expired under a TTL that names no other column.

    `declared` is the type of `__timestamp`, whose zone says when a day begins.
    """
    time = f"CAST(fromUnixTimestamp64Milli(toInt64({timestamp_ms:d})), {literal(declared)})"
    row = f"SELECT {time} AS {TIMESTAMP}"
    return bool(server.rows(f"SELECT 1 FROM ({row}) WHERE {ttl} <= now64()"))


def expire_rows(server: Server, table: str, key: Sequence[str], retention_ms: int) -> None:
    """Delete the versions that expired rows have replaced, and only then the expired rows."""
    cutoff = server.now_ms() - retention_ms
    cutoff = max(0, cutoff - cutoff % period_ms(retention_ms))
    expired = older_than(cutoff)
    ((count, newest),) = server.rows(f"SELECT count(), max({VERSION}) FROM {table} WHERE {expired}")
    if not int(count):
        return
    # Rows that arrive from here on, in a rebuilt table too, have higher versions and are spared.
    expired += f" AND {VERSION} <= {int(newest)}"
    names = ", ".join(map(types.quoted, key))
    replaced = (
        f"SELECT {names}, {VERSION} FROM {table} INNER JOIN ("
        f"SELECT {names}, max({VERSION}) AS __lakestream_last FROM {table} WHERE {expired}"
        f" GROUP BY {names}) AS expired USING ({names}) WHERE {VERSION} < __lakestream_last"
    )
    if server.rows(f"{replaced} LIMIT 1"):
        # A mutation runs under the server's default profile, and not with this client's settings.
        _delete(server, table, f"({names}, {VERSION}) IN ({replaced} SETTINGS final = 0)")
    _delete(server, table, expired)


def _delete(server: Server, table: str, condition: str) -> None:
    statement = f"ALTER TABLE {table} DELETE WHERE {condition}"
    server.execute(statement, mutations_sync=2, allow_nondeterministic_mutations=1)
