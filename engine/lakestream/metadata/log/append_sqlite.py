"""Reads and writes a commit of appends on SQLite, whose one lock covers every row."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sa

from lakestream.metadata import dialect, transactions
from lakestream.metadata.log import index, objects, producers, transactional_ids
from lakestream.metadata.log.append_state import Changes, Found, Head, Subject
from lakestream.metadata.transactions import CommitConnection

_NOW = f"SELECT {dialect.NOW_MS['sqlite']}"
_WRITER = "SELECT sequence, outcomes FROM writers WHERE id = ?"
_HEADS = """
SELECT id, state, start_offset, end_offset, append_time FROM logs
WHERE id IN (SELECT value FROM json_each(?))
"""
_PRODUCERS = """
SELECT log_id, producer_id, epoch, batches FROM json_each(?) CROSS JOIN producers
WHERE log_id = json_extract(value, '$[0]') AND producer_id = json_extract(value, '$[1]')
"""
_GROW = """
UPDATE logs SET end_offset = ?2, append_time = ?3, appended_bytes = appended_bytes + ?4,
    waiting_bytes = waiting_bytes + ?4, inline_bytes = inline_bytes + ?5,
    waiting_since = CASE WHEN waiting_bytes = 0 THEN ?3 ELSE waiting_since END
WHERE id = ?1
"""
_PUT_WRITER = """
INSERT INTO writers (id, sequence, commit_time, outcomes) VALUES (?1, ?2, ?3, ?4)
ON CONFLICT (id) DO UPDATE SET sequence = ?2, commit_time = ?3, outcomes = ?4
"""


def lock(through: CommitConnection, subject: Subject) -> Found:
    """Begins the transaction, and reads the state."""
    connection = through.connection
    transactions.begin(connection, "commit", through.identity)
    [(now,)] = _read(connection, _NOW)
    [(done, outcomes)] = _read(connection, _WRITER, subject.writer) or [(0, b"")]
    rows = _read(connection, _HEADS, _json(subject.log_ids))
    heads = {log_id: Head._make(head) for log_id, *head in rows}
    rows = _read(connection, _PRODUCERS, _json(subject.producers)) if subject.producers else []
    known = {(log_id, id_): producers.unpacked(*state) for log_id, id_, *state in rows}
    keys = objects.unknown(connection, subject.keys) if subject.keys else ()
    names = subject.transactional_ids
    open_ones = transactional_ids.lock(connection, names) if names else {}
    return Found(now, heads, known, objects.recent(keys, now), done, outcomes, open_ones)


def write(through: CommitConnection, subject: Subject, found: Found, changes: Changes) -> None:
    """Writes the changes, which the store then commits."""
    connection = through.connection
    objects.publish(connection, changes.keys, found.now)
    index.add(connection, changes.entries)
    producers.save(connection, changes.producers)
    _write(connection, _GROW, [(log_id, *growth) for log_id, growth in changes.grown.items()])
    _write(connection, _PUT_WRITER, [(subject.writer, subject.number, found.now, changes.outcomes)])


# These two go straight to the driver, since SQLAlchemy would take longer than the statements.
def _read(connection: sa.Connection, query: str, *values: Any) -> list[Any]:
    try:
        return list(_driver(connection).execute(query, values))
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(query, None, error, sqlite3.Error) from None


def _write(connection: sa.Connection, statement: str, rows: Iterable[Sequence[Any]]) -> None:
    try:
        _driver(connection).executemany(statement, rows)
    except sqlite3.Error as error:
        raise sa.exc.DBAPIError.instance(statement, None, error, sqlite3.Error) from None


def _driver(connection: sa.Connection) -> Any:
    return connection.connection.driver_connection


def _json(values: object) -> str:
    return msgspec.json.encode(values).decode()
