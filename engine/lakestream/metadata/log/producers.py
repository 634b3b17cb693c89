"""Stores what each log remembers of its idempotent producers. The log's lock covers these rows."""

import struct
from collections.abc import Collection, Iterable
from typing import Any

import sqlalchemy as sa

from lakestream.api.idempotence import Producer, RecentBatch
from lakestream.metadata import dialect
from lakestream.metadata.schema import producers

States = dict[tuple[int, int], Producer]  # By log id and producer id.

_BATCH = struct.Struct(">iiqq")
_COLUMNS = ("log_id", "producer_id", "epoch", "append_time", "batches")
_ALL = sa.select(*(producers.c[name] for name in _COLUMNS))
_OF_LOGS = dialect.built_once(
    lambda c: _ALL.where(dialect.among_parameter(c, producers.c.log_id, "logs"))
)
_CHOSEN = dialect.built_once(
    lambda c: _OF_LOGS(c).where(dialect.among_parameter(c, producers.c.producer_id, "ids"))
)


def load(connection: sa.Connection, log_ids: Collection[int], ids: Collection[int]) -> States:
    values = {"logs": list(log_ids), "ids": list(ids)}
    return _states(connection.execute(_CHOSEN(connection), values))


def of_logs(connection: sa.Connection, log_ids: Collection[int], limit: int) -> States:
    return _states(connection.execute(_OF_LOGS(connection).limit(limit), {"logs": list(log_ids)}))


def _states(rows: Iterable[Any]) -> States:
    states = {}
    for log_id, producer_id, epoch, _, packed in rows:
        batches = list(map(RecentBatch._make, _BATCH.iter_unpack(packed)))
        real = tuple(batch for batch in batches if batch.records)
        states[log_id, producer_id] = Producer(epoch, real, outdated=not batches[-1].records)
    return states


def outdate(connection: sa.Connection, damaged_logs: Collection[int]) -> None:
    """Marks every producer as possibly further than its row says, as it is after a restore.

    The rows still tell a retry from a new batch, except in logs that have lost records. The mark is
    a batch of no records at the row's end.
    """
    connection.execute(
        producers.delete().where(dialect.among(connection, producers.c.log_id, damaged_logs))
    )
    marked = producers.c.batches.op("||")(bytes(_BATCH.size))
    connection.execute(producers.update().values(batches=sa.cast(marked, sa.LargeBinary)))


def save(connection: sa.Connection, states: States) -> None:
    rows = [
        (*key, epoch, batches[-1].append_time, b"".join(_BATCH.pack(*batch) for batch in batches))
        for key, (epoch, batches, _) in states.items()
    ]
    dialect.put_rows(connection, producers, _COLUMNS, rows, replace=True)
