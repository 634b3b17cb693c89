"""A zero-copy table beside a copied one, and what the layout of compacted objects costs a query.

python -m benchmarks.zero_copy [--runs 3] [MEASURE...]
"""

import asyncio
import functools
import tempfile
import time
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import rig
from benchmarks.materialization import BATCH, DISTINCT, batch, declare, lake, orders, reached
from benchmarks.rig import STANDARD, cpu_seconds, on_engine
from lakestream.api.policy import MaterializationPolicy, TableLayout, TableRetention
from lakestream.api.units import KIB, MIB
from lakestream.records import arrow, batches
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import collector_of
from lakestream.storage.formats import parquet
from lakestream.tables.sql import materializations
from tests.support.logs import queue
from tests.support.roles import RoleProcess
from tests.support.waiting import eventually

ROUNDS, PARTITIONS = 24, 4
ROUND_BATCHES = 2 * PARTITIONS
COUNT = ROUNDS * ROUND_BATCHES * BATCH
QUANTITY = "sum((decode(value) ->> 'quantity')::int)"
_ONE_SNAPSHOT = TableLayout(retention=TableRetention(max_snapshots=1))
KINDS = {
    "No table": (None, None),
    "Copied table": (MaterializationPolicy("lake", table=_ONE_SNAPSHOT), "sum(quantity)"),
    "Zero-copy table": (
        MaterializationPolicy("lake", table=_ONE_SNAPSHOT, zero_copy=True),
        QUANTITY,
    ),
}


async def _stored_mib(engine):
    pages = [page for name in ("compacted", "tables") async for page in engine.objects.list(name)]
    return sum(item.size for page in pages for item in page) / MIB


async def _feed(engine, topic, policy, rounds):
    """Each round waits for its files and its commit, so that every kind makes as many."""
    (stream,) = await declare(engine, [topic], PARTITIONS, config=STANDARD, policy=policy)
    for first in range(0, rounds * ROUND_BATCHES, ROUND_BATCHES):
        numbers = range(first, first + ROUND_BATCHES)
        sent = [(stream.log_ids[n % PARTITIONS], n * BATCH % DISTINCT) for n in numbers]
        await asyncio.gather(*(queue(engine, i, batch("json", b"", at)) for i, at in sent))
        for frontier in ("compacted", "materialized") if policy else ("compacted",):
            await reached(engine, [stream], frontier)


async def _settle(engine):
    """Lets the tables follow the last merges, as they would within the hour."""
    await maintenance_of(engine).run()
    due = materializations.update().values(due=0)
    await engine.metadata.write(lambda connection: connection.execute(due), watermark=False)

    async def idle():
        rows = await engine.metadata.read(lambda c: c.execute(materializations.select()).all())
        return all(row.due for row in rows)

    await eventually(idle, timeout=120)
    await collector_of(engine).collect(0)
    return await _stored_mib(engine)


def beside_a_copy(servers, options):
    """The same JSON orders through a real compactor, each kind in a cluster of its own."""
    quantity = sum(orders()[n % DISTINCT]["quantity"] for n in range(COUNT))
    for kind, (policy, total) in KINDS.items():
        with (
            servers.lakestream(delay=0) as broker,
            RoleProcess("compactor", broker.stores, INTERVAL="1s") as compactor,
            lake(broker) as db,
        ):
            feed = functools.partial(_feed, policy=policy)
            on_engine(broker.stores, functools.partial(feed, topic="imports", rounds=1))
            before, cpu = on_engine(broker.stores, _settle), cpu_seconds(compactor)
            with rig.store_traffic(broker.stores) as traffic:
                on_engine(broker.stores, functools.partial(feed, topic="orders", rounds=ROUNDS))
                stored = on_engine(broker.stores, _settle) - before
            yield f"{kind}: compactor CPU, s", cpu_seconds(compactor) - cpu
            yield f"{kind}: stored, MiB", stored
            folders = ("compacted", "tables")
            yield f"{kind}: PUTs", sum(traffic.requests("PUT", name) for name in folders)
            yield (
                f"{kind}: uploaded, MiB",
                sum(traffic.bytes("PUT", name) for name in folders) / MIB,
            )
            if policy:
                query = f"SELECT count(*), {total} FROM lake.shop.orders"
                assert db.execute(query).fetchone() == (COUNT, quantity)
                yield f"{kind}: DuckDB sums a field, CPU s", _least_cpu(db.execute, query)


def _least_cpu(act, *arguments, tries=5):
    times = []
    for _ in range(tries):
        started = time.process_time()
        act(*arguments)
        times.append(time.process_time() - started)
    return min(times)


def layouts(servers, options):
    """One merged object of orders, with other row groups and with plain integers."""
    firsts = range(0, DISTINCT, BATCH)
    stamped = (batches.stamp(batch("json", b"", first), first, None) for first in firsts)
    records = pa.concat_tables(map(arrow.to_arrow, stamped)).combine_chunks()
    plain = {**parquet.WRITE_OPTIONS, "column_encoding": None}
    variants = {
        "900 KiB row groups, as stored": (900 * KIB, parquet.WRITE_OPTIONS),
        "900 KiB, plain integers": (900 * KIB, plain),
        "8 MiB row groups": (8 * MIB, parquet.WRITE_OPTIONS),
        "One row group": (parquet.plain_size(records), parquet.WRITE_OPTIONS),
    }
    yield "Records of the object, MiB", parquet.plain_size(records) / MIB
    with tempfile.TemporaryDirectory() as folder, duckdb.connect(config={"threads": 1}) as db:
        for number, (name, (size, settings)) in enumerate(variants.items()):
            path = Path(folder) / f"{number}.parquet"
            rows = len(records) * size // parquet.plain_size(records)
            pq.write_table(records, path, row_group_size=rows, **settings)
            file = pq.ParquetFile(path)
            yield f"{name}: file, MiB", path.stat().st_size / MIB
            for what, total in (("a JSON field", QUANTITY), ("the offsets", 'sum("offset")')):
                query = f"SELECT {total} FROM read_parquet('{path}')"
                yield f"{name}: DuckDB sums {what}, CPU ms", 1000 * _least_cpu(db.execute, query)
            read = functools.partial(file.read_row_group, 0, use_threads=False)
            yield f"{name}: decoding for a first fetch, CPU ms", 1000 * _least_cpu(read)


MEASURES = (beside_a_copy, layouts)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
