"""Measures the compaction of wide clusters.

python -m benchmarks.compaction [--runs 3] [MEASURE...]
"""

import asyncio
import tempfile
import time
from pathlib import Path

from confluent_kafka import Producer

from benchmarks import rig
from lakestream.api.units import GIB, KIB
from lakestream.metadata.log import rows as logs
from lakestream.roles.compactor import compaction_of
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.roles import RoleProcess
from tests.support.stores import Stores
from tests.support.wide import steady_puts_per_gib

_CALLS = "lakestream_object_store_call_duration_seconds_count"


def first_half_minute(servers, options):
    """Real roles and real time, which is too short for the logs to become Parquet: see `steady`."""
    name, partitions, rate = "200 partitions at 12 MiB/s, the first 26 s", 200, 12 * KIB
    with servers.lakestream() as broker, RoleProcess("compactor", broker.stores) as compactor:
        topic, errors = rig.new_topic(broker, partitions), []
        report = {"delivery.report.only.error": True, "on_delivery": lambda e, _: errors.append(e)}
        producer = Producer({"bootstrap.servers": broker.address, **rig.BULK, **report})
        producer.list_topics(topic, 60)
        count, cpu, started = 26 * rate, rig.cpu_seconds(compactor), time.monotonic()
        for sent in range(count):
            value = rig.RANDOM_VALUES[sent % len(rig.RANDOM_VALUES)]
            while len(producer) > 50_000:
                producer.poll(0.01)
            producer.produce(topic, value, None, sent % partitions)
            if sent % 256 == 0:
                producer.poll(max(0, started + sent / rate - time.monotonic()))
        assert producer.flush(120) == 0 and not errors, errors[:1]
        done = sum(compactor.metric(f"lakestream_{n}_bytes_total") for n in ("packed", "compacted"))
        yield f"{name}: share compacted or packed", done / (count * KIB)
        for call in ("put", "get"):
            yield f"{name}: {call.upper()}s/GiB", compactor.metric(_CALLS, call=call) / (done / GIB)
        yield f"{name}: compactor CPU, s/GiB", (rig.cpu_seconds(compactor) - cpu) / (done / GIB)
        yield f"{name}: compactor peak, MiB", rig.peak_mib(compactor)
        rig.replay(broker, topic, partitions, count)


def steady(servers, options):
    """Long enough for eight files of each log, with a clock that skips and sizes scaled down."""
    with tempfile.TemporaryDirectory() as folder:
        puts = asyncio.run(steady_puts_per_gib(Stores.embedded(Path(folder)), seconds=1500))
    yield "200 partitions at 12 MiB/s for 25 minutes: compaction PUTs/GiB, with merges", puts


def small_batches(servers, options):
    """The two steps for 4 s of traffic: packing it, and the files that follow within 15 minutes."""
    name = "2,000 partitions, 20 flushes"

    async def measure(engine):
        log_ids, figures = await new_logs(engine, 2000, rig.STANDARD), {}
        for n in range(20):
            await asyncio.gather(*(append(engine, i, b"%100d" % n) for i in log_ids))
        await asyncio.sleep(4)
        flushed = len(await keys_in(engine, "wal"))
        for step, interval in (("packing", 4), ("Parquet", 0)):
            started, cpu = time.monotonic(), time.process_time()
            await compaction_of(engine).run(interval)
            figures[f"{name}: {step}, s"] = time.monotonic() - started
            figures[f"{name}: {step}, CPU s"] = time.process_time() - cpu
            rows = (await engine.metadata.read(logs.load)).values()
            assert not any(row.waiting_bytes for row in rows)
        figures[f"{name}: packing, PUTs"] = len(await keys_in(engine, "wal")) - flushed
        figures[f"{name}: Parquet, PUTs"] = len(await keys_in(engine, "compacted"))
        for log_id in log_ids[::400]:
            assert await read_all(engine, log_id) == [(n, b"%100d" % n) for n in range(20)]
        return figures

    async def opened(stores):
        async with stores.open(flush_interval=0.2) as engine:
            return await measure(engine)

    with servers.stores() as stores:
        yield from asyncio.run(opened(stores)).items()


MEASURES = (first_half_minute, steady, small_batches)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
