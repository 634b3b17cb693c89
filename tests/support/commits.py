"""For tests that call a sink directly, with no compactor between."""

import asyncio
import contextlib
import threading
from datetime import UTC, datetime, timedelta

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import Change
from lakestream.tables.toolkit.files import ClusterConnection

NAME = TableIdentifier(namespace="shop", name="orders")
SOURCE = "first"
NOW = datetime.now(UTC).replace(microsecond=0)


def schema_of(*fields):
    return pa.schema(
        [
            *fields,
            pa.field("__partition", pa.int32(), False),
            pa.field("__offset", pa.int64(), False),
            pa.field("__timestamp", pa.timestamp("us", "UTC"), False),
        ]
    )


ORDERS = schema_of(pa.field("id", pa.int64(), False), ("note", pa.string()))


def orders(ids, note="n"):
    return [{"id": n, "note": note} for n in ids]


def change_for(table, rows=(), deletes=None, *, source=SOURCE):
    """The next commit of partition 0. `rows` is a list of dicts, or a mapping of columns."""
    if not isinstance(rows, dict):
        rows = {name: [row.get(name) for row in rows] for name in {k for r in rows for k in r}}
    count = len(next(iter(rows.values()), ()))
    start = table.offsets(source, 1)
    offsets = range(start.get(0, 0), start.get(0, 0) + count)
    columns = {
        "__partition": [0] * count,
        "__offset": offsets,
        "__timestamp": [NOW] * count,
        **rows,
    }
    arrays = [pa.array(columns.get(f.name, [None] * count), f.type) for f in table.schema]
    if deletes is not None:
        keys = pa.schema([table.schema.field(name) for name in deletes[0]])
        deletes = pa.Table.from_pylist(deletes, keys)
    end = {0: offsets.stop + (deletes is not None or not count)}
    return Change(source, start, end, pa.table(arrays, schema=table.schema), deletes)


def commit(table, rows=(), deletes=None, **options):
    table.commit(change_for(table, rows, deletes, **options))


def days_ago(days):
    return NOW - timedelta(days=days)


def keys_of(s3):
    return {
        "s3.endpoint": s3.endpoint,
        "s3.region": s3.region,
        "s3.access-key-id": s3.access_key,
        "s3.secret-access-key": s3.secret_key,
    }


def outside(values, properties=None, storage="file:///unused"):
    """The connection of a catalog that does not use the cluster's stores."""
    unused = dict.fromkeys(("metadata", "objects", "loop"))
    return ClusterConnection("lake", values, properties or {}, **unused, storage_url=storage)


class Background:
    """An event loop on a thread of its own, since sinks and table readers block."""

    def __enter__(self):
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self._stack = contextlib.AsyncExitStack()
        return self

    def __exit__(self, *_):
        self.run(self._stack.aclose())
        self.run(self.loop.shutdown_default_executor())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()

    def run(self, call):
        return asyncio.run_coroutine_threadsafe(call, self.loop).result()

    def enter(self, context):
        return self.run(self._stack.enter_async_context(context))

    def connection(self, engine, properties=None):
        """The connection of a catalog in the cluster's own stores."""
        return ClusterConnection(
            catalog="lake",
            values={},
            properties=properties or {},
            metadata=engine.metadata,
            objects=engine.objects,
            loop=self.loop,
            storage_url=engine.storage_url,
        )
