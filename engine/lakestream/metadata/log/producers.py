"""Stores what each log remembers of its idempotent producers. The log's lock covers these rows."""

import struct
from collections.abc import Collection, Mapping
from itertools import starmap

import sqlalchemy as sa

from lakestream.api.idempotence import Producer, RecentBatch
from lakestream.metadata import dialect
from lakestream.metadata.schema import producers

States = dict[tuple[int, int], Producer]  # By log id and producer id.

_BATCH = struct.Struct(">iiqq")
_COLUMNS = ("log_id", "producer_id", "epoch", "append_time", "batches")
_REMOVE = """
DELETE FROM producers
WHERE (log_id, producer_id) IN (SELECT * FROM unnest(%b::bigint[], %b::bigint[]))
"""


def packed(producer: Producer) -> bytes:
    """The column `batches`, without the mark of `outdate`."""
    return b"".join(starmap(_BATCH.pack, producer.batches))


def unpacked(epoch: int, column: bytes) -> Producer:
    batches = list(map(RecentBatch._make, _BATCH.iter_unpack(column)))
    real = tuple(batch for batch in batches if batch.records)
    return Producer(epoch, real, outdated=not batches[-1].records)


def of_logs(connection: sa.Connection, log_ids: Collection[int], limit: int) -> States:
    query = sa.select(*producers.c["log_id", "producer_id", "epoch", "batches"]).limit(limit)
    rows = connection.execute(query.where(dialect.among(connection, producers.c.log_id, log_ids)))
    return {(log_id, producer_id): unpacked(*state) for log_id, producer_id, *state in rows}


def save(connection: sa.Connection, states: Mapping[tuple[int, int], Producer]) -> None:
    rows = [(*key, p.epoch, p.batches[-1].append_time, packed(p)) for key, p in states.items()]
    if postgresql := dialect.is_postgresql(connection):
        keys = [log_id for log_id, _ in states], [producer_id for _, producer_id in states]
        connection.exec_driver_sql(_REMOVE, keys)
    dialect.put_rows(connection, producers, _COLUMNS, rows, replace=not postgresql)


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
