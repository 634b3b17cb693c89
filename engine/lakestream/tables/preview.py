"""Reads the newest rows of a stream's table, for `lakestream show`."""

import pyarrow as pa

from lakestream.api.errors import StoreUnavailable
from lakestream.api.resolution import Resolution
from lakestream.api.streams import Stream
from lakestream.tables.sink import Layout, Sink
from lakestream.tables.sinks.pool import SinkPool
from lakestream.tables.sinks.threads import run_in_own_thread
from lakestream.tables.toolkit.claim import read_claim
from lakestream.tables.toolkit.columns import plain_schema


async def preview(
    sinks: SinkPool, stream: Stream, table: Resolution, limit: int
) -> pa.Table | None:
    """Returns the rows in the table's schema, or None if the stream has no table of its own yet."""

    def read(sink: Sink) -> pa.Table | None:
        found = sink.load(table.table, Layout())
        claim = read_claim(found.claim) if found else None
        if not claim or (claim.namespace, claim.topic) != (stream.namespace, stream.logical_name):
            return None
        if claim.zero_copy:
            from lakestream.tables.delivery.zero_copy.preview import newest

            return newest(sink, table.table, limit)
        if claim.key:
            found = sink.load(table.table, Layout(key=claim.key))
        if found is None:
            return None
        schema = plain_schema(found.schema)
        return found.newest(limit).select(schema.names).cast(schema)

    try:
        async with sinks.using(table.catalog, table.policy.connection_overrides) as sink:
            return await run_in_own_thread(read, sink)
    except Exception as error:
        cause = sinks.redactor.describe(error)
        raise StoreUnavailable(f"{table.full_name} cannot be read: {cause}") from None
