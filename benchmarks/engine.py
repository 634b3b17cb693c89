"""Measures the engine, with real clients, on PostgreSQL and a MinIO that takes 50 ms longer.

python -m benchmarks.engine [--tansu BINARY] [--runs 3] [--seconds 6] [MEASURE...]
"""

import asyncio
import collections
import functools
import multiprocessing
import random
import struct
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from types import SimpleNamespace

import boto3
import botocore.config
import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import Consumer

from benchmarks import rig
from benchmarks.rig import STANDARD, new_topic, on_engine, percentile, produce, replay, trickle
from lakestream.api.records import Record
from lakestream.api.units import GIB, KIB
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.append import Append, commit
from lakestream.metadata.log.objects import new_name
from lakestream.records import batches
from lakestream.records.arrow import SCHEMA
from lakestream.roles.compactor import compaction_of
from lakestream.storage.formats.parquet import WRITE_OPTIONS
from lakestream.storage.read.loader import units_of
from tests.support.logs import append
from tests.support.roles import RoleProcess
from tests.support.waiting import until

LOW_LATENCY = {"lakestream.profile": "LowLatency"}
_COMPACTED = "lakestream_compacted_bytes_total"
_CALLS = "lakestream_object_store_call_duration_seconds_count"


def text_values():
    """1 KiB of words, which zstd shrinks about three times."""
    choose = random.Random(1)
    words = [choose.randbytes(choose.randint(2, 4)).hex() for _ in range(600)]
    return [" ".join(choose.choices(words, k=220)).encode()[:KIB] for _ in range(16_384)]


def limit(servers, options):
    """With enough PUTs in flight that the machine is the limit, and not the store's delay."""
    body, in_flight, count = b"".join(rig.RANDOM_VALUES[:4096]), 16, 128
    with servers.bucket() as stores, ThreadPoolExecutor(in_flight) as threads:
        client = boto3.session.Session().client(
            "s3",
            endpoint_url=stores.environment["AWS_ENDPOINT_URL"],
            aws_access_key_id=servers.minio.access_key,
            aws_secret_access_key=servers.minio.secret_key,
            region_name=servers.minio.region,
            config=botocore.config.Config(max_pool_connections=in_flight),
        )
        bucket, started = stores.storage.removeprefix("s3://"), time.perf_counter()
        list(
            threads.map(
                lambda n: client.put_object(Bucket=bucket, Key=f"plain/{n}", Body=body),
                range(count),
            )
        )
        yield "The limit: plain 4 MiB PUTs, MiB/s", 4 * count / (time.perf_counter() - started)


def peer(servers, options):
    if not options.tansu:
        return
    with servers.tansu(options.tansu) as tansu:
        topic = new_topic(tansu)
        with rig.store_traffic(tansu.stores) as traffic:
            rate, cpu, count = produce(tansu, topic, 16, seconds=options.seconds)
        yield "Tansu: produce, MiB/s", rate
        yield "Tansu: broker CPU, s/GiB", cpu
        yield "Tansu: PUTs/GiB", traffic.requests("PUT") / (count * KIB / GIB)
        yield from _replayed("Tansu: replay", servers, tansu, topic, count)


def throughput(servers, options):
    with servers.lakestream() as broker:
        topic = new_topic(broker)
        with rig.store_traffic(broker.stores) as traffic:
            rate, cpu, count = produce(broker, topic, 16, seconds=options.seconds)
        yield "Produce, MiB/s", rate
        yield "Broker CPU, s/GiB", cpu
        yield "PUTs/GiB", traffic.requests("PUT") / (count * KIB / GIB)
        yield "Broker peak while producing, MiB", rig.peak_mib(broker)
        rig.compact(broker.stores, topic)
        yield from _replayed("Replay from Parquet", servers, broker, topic, count)
        yield "Broker peak after the replay, MiB", rig.peak_mib(broker)
        waits = trickle(broker, new_topic(broker, 16, STANDARD), options.seconds)
        yield "Acknowledgement p99, Standard, ms", percentile(waits, 0.99)
        quiet = new_topic(broker)
        yield "Acknowledgement p99, ms", percentile(trickle(broker, quiet, options.seconds), 0.99)
        # The replay has a process of its own, or it would delay this one's clock readings.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            there = SimpleNamespace(address=broker.address)
            pool.submit(replay, there, topic, 16, 1).result()
            with rig.beside(lambda stop: trickle(broker, quiet, 0, until=stop)) as waits:
                pool.submit(replay, there, topic, 16, count).result()
        yield "Acknowledgement p99 during a replay, ms", percentile(waits[0], 0.99)


def _replayed(name, servers, broker, topic, count):
    with servers.cpu(broker) as used, rig.store_traffic(broker.stores) as traffic:
        rate = replay(broker, topic, 16, count)
    yield f"{name}, MiB/s", rate
    yield f"{name}, GETs/GiB", traffic.requests("GET") / (count * KIB / GIB)
    yield from _for_each_gib(name, used, count)


def _for_each_gib(name, used, records):
    for party, seconds in used.items():
        yield f"{name}: {party} CPU, s/GiB", seconds / (records * KIB / GIB)


def side_by_side(servers, options):
    """Measures plain PUTs, Tansu and Lakestream together, so that a machine's drift hits all."""
    found = dict([*limit(servers, options), *peer(servers, options), *throughput(servers, options)])
    yield from found.items()
    for ours, theirs in (
        ("Produce, MiB/s", "The limit: plain 4 MiB PUTs, MiB/s"),
        ("Produce, MiB/s", "Tansu: produce, MiB/s"),
        ("Broker CPU, s/GiB", "Tansu: broker CPU, s/GiB"),
        ("Replay from Parquet, MiB/s", "Tansu: replay, MiB/s"),
    ):
        if theirs in found:
            yield f"{ours.split(',')[0]} / {theirs.split(',')[0]}", found[ours] / found[theirs]


def low_latency(servers, options):
    with (
        servers.stores() as stores,
        RoleProcess("broker", stores, 0, ZONE="a") as broker,
        RoleProcess("broker", stores, 1, ZONE="b") as other,
    ):
        near, far = _in_zone(broker, "a"), _in_zone(other, "b")
        waits = trickle(near, new_topic(broker, 16, LOW_LATENCY), options.seconds)
        yield "Acknowledgement p99, LowLatency, ms", percentile(waits, 0.99)
        topic = new_topic(broker, 16, LOW_LATENCY)
        yield "End to end p99, LowLatency, two brokers, ms", _end_to_end(near, far, topic, options)
        assert not other.metric("lakestream_appended_records_total")
        waits = trickle(near, new_topic(broker, 16, LOW_LATENCY), options.seconds, rate=2000)
        yield "Acknowledgement p99, LowLatency, 2,000 records/s, ms", percentile(waits, 0.99)


def _in_zone(broker, zone):
    return SimpleNamespace(address=broker.address, client=f"zone_id={zone}")


def _end_to_end(writing, reading, topic, options):
    ages = []
    with rig.reader(reading, topic, 16) as consumer:
        consumer.poll(2)

        def read(stop):
            while (message := consumer.poll(1)) or not stop.is_set():
                ages.extend([rig.age_ms(message)] if message else [])

        with rig.beside(read):
            sent = len(trickle(writing, topic, options.seconds))
            until(lambda: len(ages) == sent)
    return percentile(ages, 0.99)


def tail(servers, options):
    with servers.lakestream() as broker, RoleProcess("broker", broker.stores, 1) as other:
        topic, counts = new_topic(broker, 16, STANDARD), collections.Counter()

        def read(stop):
            settings = {"bootstrap.servers": broker.address, "auto.offset.reset": "earliest"}
            groups = [Consumer(settings | {"group.id": f"g{n}"}) for n in range(10)]
            for consumer in groups:
                consumer.subscribe([topic])
            while not stop.wait(0.02):
                for number, consumer in enumerate(groups):
                    counts[number] += len(consumer.consume(1000, 0))
            for consumer in groups:
                consumer.close()

        def total(call):
            return [each.metric(_CALLS, call=call) for each in (broker, other)]

        # Each write of the watermark reads it first, so those GETs equal the PUTs.
        with rig.beside(read):
            sent = len(trickle(broker, topic, 1))
            until(lambda: len(counts) == 10 and set(counts.values()) == {sent})
            gets, puts = total("get"), total("put")
            sent += on_engine(broker.stores, lambda engine: _append_elsewhere(engine, topic))
            until(lambda: set(counts.values()) == {sent})
            extra = [
                g - g0 - (p - p0)
                for g, g0, p, p0 in zip(total("get"), gets, total("put"), puts, strict=True)
            ]
        yield "Ten groups at the tail, GETs for each object on a broker", max(extra) / 20


async def _append_elsewhere(engine, topic):
    """Twenty objects that neither broker wrote, each with a record for every partition."""
    for _ in range(20):
        log_ids = engine.catalog.current.topics[topic].log_ids
        await asyncio.gather(*(append(engine, log_id, bytes(KIB)) for log_id in log_ids))
        await asyncio.sleep(0.1)
    return 20 * 16


def compaction(servers, options):
    """One pass, store calls included, beside pyarrow writing the same files from ready tables."""

    async def both(engine):
        started = time.process_time()
        await compaction_of(engine).run()
        ours, alone = time.process_time() - started, 0
        for log_id in engine.catalog.current.topics[topic].log_ids:
            for entry in await engine.logs.entries(log_id):
                groups = await engine.loader.read_groups(list(units_of([entry])))
                started = time.process_time()
                with pq.ParquetWriter(pa.BufferOutputStream(), SCHEMA, **WRITE_OPTIONS) as writer:
                    for group in groups:
                        writer.write_table(group)
                alone += time.process_time() - started
        return ours, alone

    with servers.lakestream() as broker:
        topic, values = new_topic(broker, 16, STANDARD), text_values()
        _, _, count = produce(broker, topic, 16, records=400 * 1024, values=values)
        ours, alone = on_engine(broker.stores, both)
        replay(broker, topic, 16, count, values)
    yield "Compaction, MiB a CPU second", 400 / ours
    yield "pyarrow alone, MiB a CPU second", 400 / alone
    yield "Compaction, % of pyarrow alone", 100 * alone / ours


def growth(servers, options):
    values = text_values()
    for size in (150, 1500):
        with servers.lakestream() as broker:
            topic = new_topic(broker)
            rate, _, count = produce(broker, topic, 16, records=size * 1024, values=values)
            with RoleProcess("compactor", broker.stores, INTERVAL="1s") as compactor:
                started = time.perf_counter()
                until(lambda c=compactor, n=count: c.metric(_COMPACTED) > n * KIB, timeout=600)
                yield f"{size} MiB: compaction, s", time.perf_counter() - started
                if size > 1000:
                    until(
                        lambda c=compactor: c.metric("lakestream_merged_objects_total") >= 128,
                        timeout=600,
                    )
                yield f"{size} MiB: compactor peak, MiB", rig.peak_mib(compactor)
            yield f"{size} MiB: produce, MiB/s", rate
            yield f"{size} MiB: replay, MiB/s", replay(broker, topic, 16, count, values)
            yield f"{size} MiB: broker peak, MiB", rig.peak_mib(broker)


def partitions(servers, options):
    """librdkafka walks all partitions of a topic that it writes to, so the layout matters."""
    rates = []
    for topics, width in ((1, 16), (1, 10_000), (100, 100)):
        name, active = f"{topics} x {width:,} partitions", min(width, 100)
        with servers.lakestream() as broker:
            *_, topic = (new_topic(broker, width) for _ in range(topics))
            with servers.cpu(broker) as used:
                rate, _, count = produce(broker, topic, active, seconds=options.seconds)
            rates.append(rate)
            yield f"{name}, {active} active: produce, MiB/s", rate
            yield f"{name}: % of the 16-partition rate", 100 * rate / rates[0]
            yield from _for_each_gib(name, used, count)
            yield f"{name}: broker peak, MiB", rig.peak_mib(broker)
            replay(broker, topic, active, count)


def idle(servers, options):
    with servers.lakestream() as broker:
        topic = new_topic(broker, 10_000)
        produce(broker, topic, 100, records=10_000)
        rig.compact(broker.stores, topic)
        with (
            RoleProcess("compactor", broker.stores) as compactor,
            RoleProcess("gc", broker.stores) as gc,
        ):
            roles = broker, compactor, gc
            time.sleep(10)
            before = [(rig.cpu_seconds(role), role.metric(_CALLS, call="put")) for role in roles]
            time.sleep(10)
            used = [
                rig.cpu_seconds(role) - cpu for role, (cpu, _) in zip(roles, before, strict=True)
            ]
            puts = [
                role.metric(_CALLS, call="put") - n
                for role, (_, n) in zip(roles, before, strict=True)
            ]
        yield "10,000 partitions: busiest idle role, % of a core", 10 * max(used)
        yield "PUTs in 10 idle seconds", sum(puts)


def start(servers, options):
    with servers.lakestream() as broker:
        broker.stop()
        started = time.perf_counter()
        broker.start()
        yield "Broker start to ready, s", time.perf_counter() - started


async def _records(engine, topic):
    rows = await engine.metadata.read(logs.load, engine.catalog.current.topics[topic].log_ids)
    return sum(row.end_offset for row in rows.values())


def small_requests(servers, options):
    """500 connections, each with five Produce requests of one 100 B record in flight."""

    async def client(port, topic, number, deadline):
        batch = batches.encode([Record(bytes(100))])
        body = struct.pack(">hhihhhii", 0, 3, 0, -1, -1, -1, 30_000, 1)
        body += struct.pack(
            f">h{len(topic)}siii", len(topic), topic.encode(), 1, number % 16, len(batch)
        )
        frame = struct.pack(">i", len(body + batch)) + body + batch
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(frame * 5)
        sent, answered = 5, 0
        while answered < sent:
            reply = await reader.readexactly(int.from_bytes(await reader.readexactly(4)))
            assert reply[18 + len(topic) :][:2] == b"\0\0"
            answered += 1
            if time.monotonic() < deadline:
                writer.write(frame)
                sent += 1
        writer.close()
        return answered

    async def flood(port, topic):
        deadline = time.monotonic() + options.seconds
        return sum(await asyncio.gather(*(client(port, topic, n, deadline) for n in range(500))))

    with servers.lakestream() as broker:
        topic, cpu, started = new_topic(broker), rig.cpu_seconds(broker), time.perf_counter()
        count = asyncio.run(flood(broker.port, topic))
        yield "Small requests a second", count / (time.perf_counter() - started)
        yield "Small requests a broker CPU second", count / (rig.cpu_seconds(broker) - cpu)
        assert on_engine(broker.stores, lambda engine: _records(engine, topic)) == count


def commits(servers, options):
    """The commit alone, from four processes, with one batch for each of its partitions."""
    spawn = multiprocessing.get_context("spawn")
    with servers.stores() as stores, ProcessPoolExecutor(4, spawn) as pool:
        for width in (16, 100, 1000):
            on_engine(stores, lambda e, w=width: e.catalog.edit(lambda d: _wide_topic(d, w)))
            writer = functools.partial(_commit_for, stores, width, options.seconds / 2)
            list(pool.map(functools.partial(_commit_for, stores, width, 0.2), range(4)))
            cpu = rig.cpu_seconds(servers.postgres)
            done = sum(pool.map(writer, range(4)))
            cpu = rig.cpu_seconds(servers.postgres) - cpu
            yield f"Commits of {width} partitions, a second", done / (options.seconds / 2)
            yield f"Commits of {width} partitions, a PostgreSQL CPU second", done / cpu


def _wide_topic(draft, width):
    return draft.create_topic("bench", f"w{width}", 4 * width)


def _commit_for(stores, width, seconds, number):
    async def writer(engine):
        log_ids = engine.catalog.current.topics[f"w{width}"].log_ids[number::4]
        first = (await engine.reader.bounds(log_ids))[log_ids[0]].end
        done, name, deadline = 0, uuid.uuid4().hex, time.monotonic() + seconds
        while time.monotonic() < deadline:
            done, key = done + 1, f"wal/{new_name(engine.clock.now_ms())}"
            batch = [Append(i, b"x", 1, 0, False, None, 0, key) for i in log_ids]
            outcomes = await engine.metadata.commit(commit, name, done, batch, watermark=False)
            assert {outcome.offset for outcome in outcomes} == {first + done - 1}
        return done

    return on_engine(stores, writer)


MEASURES = (side_by_side, low_latency, tail, compaction, start, small_requests, commits)
# The three parts of side_by_side, and the measures that take minutes.
ON_REQUEST = (limit, peer, throughput, growth, partitions, idle)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__, ON_REQUEST)
