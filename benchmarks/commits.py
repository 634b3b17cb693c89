"""Measures the commit of appends: its round trip, its width, and a snapshot held meanwhile.

python -m benchmarks.commits [--runs 3] [--seconds 6] [MEASURE...]

`held_for_an_hour` takes minutes, and runs only when it is named.
"""

import asyncio
import functools
import statistics
import tempfile
import time
from pathlib import Path

from confluent_kafka import Producer

from benchmarks import rig
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.objects import new_name
from lakestream.runtime.memory import freeze_gc
from tests.support.committing import Writer, buffers, held_snapshot, lone_store
from tests.support.logs import new_logs
from tests.support.stores import Stores

# Five flushes a second. The inline lane commits more often, but to fewer partitions at once.
AN_HOUR = 18_000


def acknowledgement(servers, options):
    """An idempotent producer that waits for each record of 1 KiB, through a real broker."""
    with servers.lakestream() as broker:
        topic, errors = rig.new_topic(broker, 1, {"lakestream.profile": "LowLatency"}), []
        settings = {"bootstrap.servers": broker.address, "enable.idempotence": True, **rig.PROMPT}
        producer, waits = Producer(settings, on_delivery=lambda e, _: errors.append(e)), []

        def send():
            started = time.perf_counter()
            producer.produce(topic, rig.RANDOM_VALUES[len(waits) % len(rig.RANDOM_VALUES)])
            assert producer.flush(60) == 0
            waits.append(1000 * (time.perf_counter() - started))

        send()
        deadline = time.monotonic() + options.seconds
        with servers.cpu(broker) as used:
            while time.monotonic() < deadline:
                send()
        producer.close()
        assert not any(errors)
        rig.replay(broker, topic, 1, len(waits))
    yield "One inline record: acknowledgement p50, ms", statistics.median(waits)
    yield "One inline record: acknowledgement p99, ms", rig.percentile(waits, 0.99)
    for party in ("broker", "PostgreSQL"):
        yield f"One inline record: {party} CPU, ms", 1000 * used[party] / (len(waits) - 1)


def round_trip(servers, options):
    """The commit alone. Where two processes take turns in a log, neither can guess its end."""
    with servers.stores(0) as stores, tempfile.TemporaryDirectory() as folder:
        embedded, seconds = Stores.embedded(Path(folder)), options.seconds / 3
        yield from _timed("Commit of one inline append", servers, stores, 1, seconds)
        yield from _timed("The same, two processes in turn", servers, stores, 1, seconds, writers=2)
        yield from list(_timed("The same on SQLite", servers, embedded, 1, seconds))[:2]


def wide(servers, options):
    freeze_gc()  # As a broker does.
    with servers.stores(0) as stores:
        for width in (100, 1000, 2000):
            name = f"Commit of {width:,} partitions"
            yield from _timed(name, servers, stores, width, options.seconds / 3)


def _timed(name, servers, stores, width, seconds, writers=1):
    topic = f"t{time.monotonic_ns()}"
    log_ids = rig.on_engine(stores, lambda engine: new_logs(engine, width, topic=topic))

    async def measure():
        async with lone_store(stores.metadata) as one, lone_store(stores.metadata) as other:
            turns = [Writer(s, n, rig.RANDOM_VALUES[0]) for n, s in enumerate((one, other))]
            waits = []

            async def commit():
                key = _key() if width > 1 else None
                started = time.perf_counter()
                offsets = await turns[len(waits) % writers].append(log_ids, key)
                waits.append(1000 * (time.perf_counter() - started))
                assert set(offsets) == {len(waits) - 1}

            for _ in turns:
                await commit()
            database, own = rig.cpu_seconds(servers.postgres), time.process_time()
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                await commit()
            own, database = time.process_time() - own, rig.cpu_seconds(servers.postgres) - database
            return statistics.median(waits), *(1000 * s / (len(waits) - 2) for s in (own, database))

    figures = ("p50, ms", "process CPU, ms", "PostgreSQL CPU, ms")
    return zip((f"{name}: {figure}" for figure in figures), asyncio.run(measure()), strict=True)


def _key():
    return f"wal/{new_name(int(time.time() * 1000))}"


def held(servers, options, commits=700):
    """100 partitions with an idempotent producer, from the tenth commit under the snapshot on."""
    with servers.stores(0) as stores:
        log_ids = rig.on_engine(stores, lambda engine: new_logs(engine, 100))

        async def measure():
            async with lone_store(stores.metadata) as store:
                writer, counts = Writer(store), []
                scan = functools.partial(store.read, logs.inline_backlog)
                for until in (10, commits):
                    while writer.number < until:
                        assert set(await writer.append(log_ids, _key())) == {writer.number - 1}
                    commit = await buffers(store, lambda: writer.append(log_ids, _key()))
                    counts.append((commit, await buffers(store, scan)))
                return counts

        size = f"SELECT pg_database_size('{stores.metadata.rpartition('/')[2]}')"
        [(before,)] = servers.postgres.execute(size)
        with held_snapshot(stores.metadata):
            (first, _), (last, scanned) = asyncio.run(measure())
            [(after,)] = servers.postgres.execute(size)
    name = f"Held snapshot, after {commits:,} commits"
    yield f"{name}: buffers for each commit", last
    yield f"{name}: times those at the start", last / first
    yield f"{name}: buffers for a scan of the logs", scanned
    yield f"{name}: bytes stored for each partition and commit", (after - before) / commits / 100


def held_for_an_hour(servers, options):
    return held(servers, options, AN_HOUR)


MEASURES = (acknowledgement, round_trip, wide, held)
ON_REQUEST = (held_for_an_hour,)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__, ON_REQUEST)
