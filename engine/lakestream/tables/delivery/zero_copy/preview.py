"""Reads the newest rows of a zero-copy table, for `lakestream show`."""

import pyarrow as pa
import pyarrow.parquet as pq

from lakestream.api.policy import TableIdentifier
from lakestream.metadata.log import pins
from lakestream.tables.delivery.zero_copy.table import PARTITION, SCHEMA, STORED
from lakestream.tables.sink import Sink
from lakestream.tables.sinks.iceberg.files import wait_on
from lakestream.tables.toolkit.files import ClusterConnection

_NEWEST_FIRST = [("timestamp", "descending"), ("offset", "descending")]


def newest(sink: Sink, name: TableIdentifier, limit: int) -> pa.Table:
    """Returns the rows with the highest timestamps, newest first. It blocks."""
    stores, best = sink.connection, SCHEMA.empty_table()
    assert isinstance(stores, ClusterConnection)
    found = wait_on(stores.loop, stores.metadata.read(pins.of_table, name))
    for pin in sorted(found, key=lambda pin: pin.entry.max_timestamp, reverse=True):
        is_full = len(best) == limit
        if is_full and (not limit or pin.entry.max_timestamp < best["timestamp"][-1].as_py()):
            break
        file = pq.ParquetFile(pa.BufferReader(wait_on(stores.loop, stores.objects.get(pin.key))))
        for group in range(file.num_row_groups):
            rows = file.read_row_group(group, STORED, use_threads=False)
            partitions = pa.repeat(pa.scalar(pin.partition, PARTITION.type), len(rows))
            rows = rows.add_column(0, PARTITION, partitions).cast(SCHEMA)
            best = pa.concat_tables([best, rows]).sort_by(_NEWEST_FIRST).slice(0, limit)
    return best
