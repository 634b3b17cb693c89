"""Reads and writes a commit of appends on SQLite, whose one lock covers every row."""

import msgspec

from lakestream.metadata import dialect, transactions
from lakestream.metadata.log import index, objects, producers
from lakestream.metadata.log.append_state import Changes, Found, Head, Subject
from lakestream.metadata.transactions import CommitConnection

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
_PUT_PRODUCER = """
INSERT INTO producers (log_id, producer_id, epoch, append_time, batches) VALUES (?, ?, ?, ?, ?)
ON CONFLICT (log_id, producer_id) DO UPDATE
SET epoch = excluded.epoch, append_time = excluded.append_time, batches = excluded.batches
"""
_PUT_WRITER = """
INSERT INTO writers (id, sequence, commit_time, outcomes) VALUES (?1, ?2, ?3, ?4)
ON CONFLICT (id) DO UPDATE SET sequence = ?2, commit_time = ?3, outcomes = ?4
"""


def lock(through: CommitConnection, subject: Subject) -> Found:
    """Begins the transaction, and reads the state."""
    connection, run = through.connection, through.connection.exec_driver_sql
    transactions.begin(connection, "commit", through.identity)
    now = dialect.now_ms(connection)
    done, outcomes = run(_WRITER, (subject.writer,)).first() or (0, b"")
    heads = {log_id: Head._make(head) for log_id, *head in run(_HEADS, _json(subject.log_ids))}
    known = {}
    if subject.producers:
        rows = run(_PRODUCERS, _json(subject.producers))
        known = {(log_id, id_): producers.unpacked(*state) for log_id, id_, *state in rows}
    keys = objects.unknown(connection, subject.keys) if subject.keys else ()
    return Found(now, heads, known, objects.recent(keys, now), done, outcomes)


def write(through: CommitConnection, subject: Subject, found: Found, changes: Changes) -> None:
    """Writes the changes, which the store then commits."""
    connection, run = through.connection, through.connection.exec_driver_sql
    objects.publish(connection, changes.keys, found.now)
    index.add(connection, changes.entries)
    if changes.grown:
        run(_GROW, [(log_id, *growth) for log_id, growth in changes.grown.items()])
    if changes.producers:
        rows = [
            (*key, producer.epoch, producer.batches[-1].append_time, producers.packed(producer))
            for key, producer in changes.producers.items()
        ]
        run(_PUT_PRODUCER, rows)
    run(_PUT_WRITER, (subject.writer, subject.number, found.now, changes.outcomes))


def _json(values: object) -> tuple[str]:
    return (msgspec.json.encode(values).decode(),)
