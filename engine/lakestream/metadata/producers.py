"""What each log remembers of its idempotent producers. Its row's lock covers these rows."""

import struct
from collections.abc import Collection, Mapping

import sqlalchemy as sa

from lakestream.api.sequences import Producer, Remembered
from lakestream.metadata import dialect
from lakestream.metadata.tables import producers

_BATCH = struct.Struct(">iiqq")
_COLUMNS = ("log_id", "producer_id", "epoch", "append_time", "batches")


def load(
    connection: sa.Connection, log_ids: Collection[int], ids: Collection[int] | None = None
) -> dict[tuple[int, int], Producer]:
    """By log id and producer id."""
    query = sa.select(*(producers.c[name] for name in _COLUMNS))
    query = query.where(dialect.among(connection, producers.c.log_id, log_ids))
    if ids is not None:
        query = query.where(dialect.among(connection, producers.c.producer_id, ids))
    return {
        (log_id, producer_id): Producer(epoch, tuple(map(Remembered._make, _BATCH.iter_unpack(b))))
        for log_id, producer_id, epoch, _, b in connection.execute(query)
    }


def save(connection: sa.Connection, states: Mapping[tuple[int, int], Producer]) -> None:
    rows = [
        (*key, epoch, batches[-1].append_time, b"".join(_BATCH.pack(*batch) for batch in batches))
        for key, (epoch, batches) in states.items()
    ]
    dialect.put_rows(connection, producers, _COLUMNS, rows, replace=True)
