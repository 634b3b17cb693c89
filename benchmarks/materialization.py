"""From a compacted log to an Iceberg table, in one process on SQLite and a folder.

python -m benchmarks.materialization throughput --format json|avro|protobuf [--mode UPSERT]
python -m benchmarks.materialization backlog --records 10000000
python -m benchmarks.materialization freshness --interval 2
python -m benchmarks.materialization idle --streams 10000
"""

import argparse
import asyncio
import contextlib
import json
import random
import struct
import tempfile
import time
from pathlib import Path

import fastavro
import psutil

from benchmarks.decoding import AVRO, PROTO, order
from lakestream.api.policy import Framework, MaterializationPolicy, TableCatalog, WriteMode
from lakestream.api.records import Record
from lakestream.api.streams import Namespace, SchemaType, StreamSchema
from lakestream.api.topics import TopicSettings
from lakestream.records import batches
from lakestream.roles.compactor import running_compactor
from lakestream.roles.settings import CompactorSettings
from lakestream.schemas.definitions import Definition
from lakestream.schemas.registry import open_registry
from lakestream.storage.compaction import Compaction
from lakestream.storage.engine import EngineOptions, open_engine
from lakestream.tables.catalogs import sink_class
from lakestream.tables.materializer import Materializer
from tests.support.decoding import avro, message_class

BATCH = 5000
DISTINCT = 200_000


async def encoder(registry, kind):
    if kind == "json":
        return lambda value: json.dumps(value, separators=(",", ":")).encode()
    text = PROTO if kind == "protobuf" else json.dumps(AVRO)
    schema_id = await registry.declare("orders-value", "shop", Definition(kind.upper(), text))
    frame = struct.pack(">bi", 0, schema_id)
    if kind == "protobuf":
        message = message_class(PROTO)
        return lambda value: frame + b"\0" + message(**value).SerializeToString()
    parsed = fastavro.parse_schema(AVRO)
    return lambda value: frame + avro(parsed, value)


async def declare(engine, topics, partitions=1, schema=SchemaType.JSON, mode=WriteMode.APPEND):
    key = None if mode == WriteMode.APPEND else ("id",)
    policy = MaterializationPolicy("lake", primary_key=key, framework=Framework(write_mode=mode))

    def edit(draft):
        draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
        draft.put_namespace(Namespace("shop", materialization=policy))
        return [
            draft.create_topic("shop", t, partitions, schema=StreamSchema(schema)) for t in topics
        ]

    return await engine.catalog.edit(edit)


async def append(engine, log_id, data):
    found = batches.validate(data, max_batch_bytes=len(data))
    await engine.writer.append(log_id, data, found, settings=TopicSettings.of({}))


@contextlib.asynccontextmanager
async def measured():
    result, process = {"peak_mib": 0}, psutil.Process()

    async def watch():
        while True:
            result["peak_mib"] = max(result["peak_mib"], process.memory_info().rss >> 20)
            await asyncio.sleep(0.02)

    watcher, wall, cpu = asyncio.create_task(watch()), time.perf_counter(), time.process_time()
    yield result
    watcher.cancel()
    result["seconds"] = round(time.perf_counter() - wall, 2)
    result["cpu_seconds"] = round(time.process_time() - cpu, 2)


async def throughput(engine, options):
    """Ten-field orders; the same 200,000 repeat."""
    schema = SchemaType.JSON if options.format == "json" else SchemaType.REGISTRY
    (stream,) = await declare(engine, ["orders"], options.partitions, schema, options.mode)
    async with open_registry(engine.metadata) as registry:
        encode, rng = await encoder(registry, options.format), random.Random(1)
        pool = [
            batches.encode(
                [Record(encode(order(rng, n)), b"%d" % n) for n in range(at, at + BATCH)]
            )
            for at in range(0, min(options.records, DISTINCT), BATCH)
        ]
        count = options.records // BATCH
        for n in range(count):
            await append(engine, stream.log_ids[n % options.partitions], pool[n % len(pool)])
        sink_class("ICEBERG")
        async with measured() as compaction:
            await Compaction(engine).run()
        async with (
            contextlib.aclosing(Materializer(engine, registry, interval=1)) as tables,
            measured() as table,
        ):
            await tables.run_once()
    bounds = await engine.reader.bounds(stream.log_ids)
    assert sum(known.materialized for known in bounds.values()) == count * BATCH
    rate = round(count * BATCH / table["cpu_seconds"])
    return {"records_per_cpu_second": rate, "table": table, "compaction": compaction}


async def backlog(engine, options):
    """The peak memory of a compactor that finds four streams' records all still in the WAL."""
    streams = await declare(engine, "abcd", options.partitions, mode=options.mode)
    log_ids = [log_id for stream in streams for log_id in stream.log_ids]
    encode, rng = await encoder(None, "json"), random.Random(1)
    data = batches.encode([Record(encode(order(rng, n)), b"%d" % n) for n in range(BATCH)])
    for n in range(options.records // BATCH):
        await append(engine, log_ids[n % len(log_ids)], data)
    async with measured() as result, running_compactor(engine, CompactorSettings(1)):
        while any(b.materialized < b.end for b in (await engine.reader.bounds(log_ids)).values()):
            await asyncio.sleep(0.2)
    return {"backlog_mib": options.records // BATCH * len(data) >> 20, **result}


async def freshness(engine, options):
    """Seconds from an acknowledgement to the commit that holds the record."""
    (stream,) = await declare(engine, ["orders"])
    (log_id,), delays = stream.log_ids, []

    async def follow(offset):
        await append(engine, log_id, batches.encode([Record(b'{"n":1}')]))
        acknowledged = time.perf_counter()
        while (await engine.reader.bounds([log_id]))[log_id].materialized <= offset:
            await asyncio.sleep(0.05)
        delays.append(time.perf_counter() - acknowledged)

    async with running_compactor(engine, CompactorSettings(options.interval)):
        await follow(0)
        async with asyncio.TaskGroup() as group:
            for offset in range(1, 41):
                group.create_task(follow(offset))
                await asyncio.sleep(options.interval / 7)
    return {"interval": options.interval, "worst_seconds": round(max(delays[1:]), 2)}


async def idle(engine, options):
    """What a compactor uses while no stream has records."""
    await declare(engine, [f"topic-{n}" for n in range(options.streams)])
    async with running_compactor(engine, CompactorSettings(options.interval)):
        await asyncio.sleep(5)
        async with measured() as result:
            await asyncio.sleep(2 * options.interval)
    return {"interval": options.interval, **result}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    runs = {run.__name__: run for run in (throughput, backlog, freshness, idle)}
    parser.add_argument("run", choices=runs)
    parser.add_argument("--format", choices=["json", "avro", "protobuf"], default="json")
    parser.add_argument("--mode", type=WriteMode, default=WriteMode.APPEND)
    parser.add_argument("--records", type=int, default=4_000_000)
    parser.add_argument("--partitions", type=int, default=4)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--interval", type=float, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "objects").mkdir()
        async with open_engine(
            metadata=f"sqlite:///{folder}/metadata.db",
            storage=f"file://{folder}/objects",
            options=EngineOptions(flush_interval=0.005),
        ) as engine:
            print(json.dumps(await runs[options.run](engine, options)))


if __name__ == "__main__":
    asyncio.run(main())
