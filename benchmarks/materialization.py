"""From the log to an Iceberg table, with real roles on PostgreSQL and MinIO. DuckDB reads it.

Each request to MinIO takes 50 ms longer.

python -m benchmarks.materialization [--runs 3] [MEASURE...]
python -m benchmarks.materialization throughput --format avro --mode UPSERT
python -m benchmarks.materialization backlog --records 10000000
python -m benchmarks.materialization idle --streams 10000
"""

import asyncio
import contextlib
import functools
import json
import random
import struct
import time

import fastavro

from benchmarks import rig
from benchmarks.decoding import AVRO, PROTO, order
from benchmarks.rig import STANDARD, cpu_seconds, on_engine
from lakestream.api.policy import Framework, MaterializationPolicy, TableCatalog, WriteMode
from lakestream.api.records import Record
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.records import batches
from lakestream.registry.connect import open_registry
from lakestream.schemas.definitions import Definition
from tests.support import duck
from tests.support.decoding import avro, message_class
from tests.support.logs import queue
from tests.support.roles import RoleProcess
from tests.support.waiting import eventually, until

FORMATS = {"json": "JSON", "avro": "Avro", "protobuf": "Protobuf"}
BATCH = 5000
DISTINCT = 200_000  # Then the orders repeat.


@functools.cache
def orders():
    rng = random.Random(1)
    return [order(rng, number) for number in range(DISTINCT)]


@functools.cache
def bodies(kind):
    if kind == "json":
        return [json.dumps(value, separators=(",", ":")).encode() for value in orders()]
    if kind == "avro":
        parsed = fastavro.parse_schema(AVRO)
        return [avro(parsed, value) for value in orders()]
    message = message_class(PROTO)
    return [b"\0" + message(**value).SerializeToString() for value in orders()]


@functools.cache
def batch(kind, frame, first):
    numbers = range(first, first + BATCH)
    return batches.encode([Record(frame + bodies(kind)[n], b"%d" % n) for n in numbers])


def policy(mode=WriteMode.APPEND):
    key = None if mode == WriteMode.APPEND else ("id",)
    return MaterializationPolicy("lake", primary_key=key, framework=Framework(write_mode=mode))


async def declare(engine, topics, partitions, kind="json", **fields):
    schema = StreamSchema(SchemaType.JSON if kind == "json" else SchemaType.REGISTRY)

    def edit(draft):
        draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
        return [draft.create_topic("shop", t, partitions, schema=schema, **fields) for t in topics]

    return await engine.catalog.edit(edit)


async def fill(engine, stream, kind, count):
    frame = b""
    if kind != "json":
        definition = Definition(kind.upper(), PROTO if kind == "protobuf" else json.dumps(AVRO))
        async with open_registry(engine.metadata) as registry:
            schema_id = await registry.declare(f"{stream.topic}-value", "shop", definition)
        frame = struct.pack(">bi", 0, schema_id)
    for first in range(0, count, 20 * BATCH):
        appends = [
            queue(
                engine,
                stream.log_ids[at // BATCH % len(stream.log_ids)],
                batch(kind, frame, at % DISTINCT),
            )
            for at in range(first, min(first + 20 * BATCH, count), BATCH)
        ]
        await asyncio.gather(*appends)


async def reached(engine, streams, frontier):
    log_ids = [log_id for stream in streams for log_id in stream.log_ids]

    async def everywhere():
        bounds = await engine.reader.bounds(log_ids)
        return all(getattr(known, frontier) == known.end for known in bounds.values())

    await eventually(everywhere, timeout=600)


def lake(broker):
    db = duck.connect(s3=broker.stores.environment)
    return contextlib.closing(duck.attach(db, f"http://127.0.0.1:{broker.http_port}/iceberg"))


def check(db, topic, count, mode):
    kept = count if mode == WriteMode.APPEND else min(count, DISTINCT)
    sent = [orders()[number % DISTINCT] for number in range(kept)]
    found = db.execute(
        f"SELECT count(*), sum(id), sum(quantity), sum(length(customer)) FROM lake.shop.{topic}"
    ).fetchone()
    assert found == (
        kept,
        sum(value["id"] for value in sent),
        sum(value["quantity"] for value in sent),
        sum(len(value["customer"]) for value in sent),
    ), found


async def attempt_is_over(engine, stream):
    async with engine.leases.hold(f"table/{stream.id}") as lease:
        return lease is not None


def throughput(servers, options):
    """The compactor's CPU time. A stream gets its policy once it is compacted, to part the two."""

    async def spent(engine, topic, kind, count):
        (stream,) = await declare(engine, [topic], options.partitions, kind, config=STANDARD)
        started = cpu_seconds(compactor)
        await fill(engine, stream, kind, count)
        await reached(engine, [stream], "compacted")
        compacted = cpu_seconds(compactor)
        await engine.catalog.edit(lambda d: d.update_stream(stream, policy=policy(options.mode)))
        await reached(engine, [stream], "materialized")
        # The attempt ends with the table's upkeep, and only then gives up its lease.
        await eventually(lambda: attempt_is_over(engine, stream), timeout=120)
        return compacted - started, cpu_seconds(compactor) - compacted

    async def warm(engine, kind):
        await spent(engine, f"{kind}_imports", kind, BATCH)
        return await spent(engine, kind, kind, options.records)

    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores, INTERVAL="1s") as compactor,
        lake(broker) as db,
    ):
        for kind in [options.format] if options.format else FORMATS:
            compacting, writing = on_engine(broker.stores, functools.partial(warm, kind=kind))
            check(db, kind, options.records, options.mode)
            figure = f"{FORMATS[kind]}, records a CPU second"
            yield f"Compacted log to Iceberg, {figure}", options.records / writing
            yield (
                f"WAL to compacted log and Iceberg, {figure}",
                (options.records / (compacting + writing)),
            )
        yield "Compactor peak, MiB", rig.peak_mib(compactor)


def freshness(servers, options):
    """From a client's send, which is before its acknowledgement, to a query that gives the row."""
    waits = {}

    def query(stop):
        while not stop.wait(0.2):
            rows = db.execute(f'SELECT "at" FROM lake.shop.fresh WHERE "at" > {begun}').fetchall()
            now = time.monotonic()
            assert len(set(rows)) == len(rows)
            waits.update({at: now - at for (at,) in rows if at not in waits})

    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores, INTERVAL=f"{options.interval}s"),
        lake(broker) as db,
    ):
        streams = on_engine(broker.stores, lambda e: declare(e, ["fresh"], 16, policy=policy()))
        rig.trickle(broker, "fresh", 0.1)  # DuckDB remembers that a table was not there.
        on_engine(broker.stores, lambda engine: reached(engine, streams, "materialized"))
        begun = time.monotonic()
        with rig.beside(query):
            sent = len(rig.trickle(broker, "fresh", 2 * options.interval))
            until(lambda: len(waits) == sent)
    figure = f"Sent to queryable at an interval of {options.interval} s"
    yield f"{figure}, p50, s", rig.percentile(waits.values(), 0.5)
    yield f"{figure}, p99, s", rig.percentile(waits.values(), 0.99)


def backlog(servers, options):
    """A compactor that finds four streams' records all still in the WAL."""

    async def filled(engine):
        streams = await declare(
            engine, "abcd", options.partitions, config=STANDARD, policy=policy(options.mode)
        )
        for stream in streams:
            await fill(engine, stream, "json", options.records // 4)
        return streams

    with servers.lakestream() as broker, lake(broker) as db:
        streams = on_engine(broker.stores, filled)
        with RoleProcess("compactor", broker.stores, INTERVAL="1s") as compactor:
            on_engine(broker.stores, lambda engine: reached(engine, streams, "materialized"))
            yield f"Compactor peak with {options.records:,} records, MiB", rig.peak_mib(compactor)
        for stream in streams:
            check(db, stream.topic, options.records // 4, options.mode)


def idle(servers, options):
    topics = [f"topic-{number}" for number in range(options.streams)]
    with servers.stores() as stores:
        on_engine(stores, lambda engine: declare(engine, topics, 1, policy=policy()))
        with RoleProcess("compactor", stores, INTERVAL=f"{options.interval}s") as compactor:
            time.sleep(options.interval)
            before = cpu_seconds(compactor)
            time.sleep(2 * options.interval)
            share = (cpu_seconds(compactor) - before) / (2 * options.interval)
    yield f"Compactor with {options.streams:,} idle tables, % of a core", 100 * share


def add_options(parser):
    parser.add_argument("--format", choices=FORMATS)
    parser.add_argument("--mode", type=WriteMode, default=WriteMode.APPEND)
    parser.add_argument("--records", type=int, default=1_200_000, help="a multiple of 20,000")
    parser.add_argument("--partitions", type=int, default=4)
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--interval", type=int, default=5)


MEASURES = (throughput, freshness)
ON_REQUEST = (backlog, idle)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__, ON_REQUEST, add_options)
