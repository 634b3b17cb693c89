"""Measures what compaction does to a consumer's bytes, and how key compaction grows with the keys.

python -m benchmarks.compacted [--runs 3] [MEASURE...]
"""

import json
import random
import time
from unittest import mock

import numpy as np
import pyarrow as pa
from confluent_kafka import Producer

from benchmarks import rig
from lakestream.api.units import GIB, KIB, MIB
from lakestream.records import arrow
from lakestream.records.header import split_batches
from lakestream.roles.compactor import maintenance_of
from tests.support.lifecycle import compact
from tests.support.wire import Wire, produce_fields

_FETCHED = "lakestream_kafka_fetched_bytes_total"
_RECORDS = 32 * 1024
_STEP = 100_000  # Keys in a request.


def _events():
    """1 KiB of JSON each, which zstd shrinks about 16 times."""
    choose = random.Random(1)
    fixed = {f"attribute_{n}": f"setting number {n} of the device" for n in range(17)}
    states = ("placed", "paid", "packed", "shipped")
    for _ in range(_RECORDS):
        event = {"id": choose.randbytes(40).hex(), "state": choose.choice(states)}
        yield json.dumps(event | fixed).encode().ljust(KIB)[:KIB]


def codecs(servers, options):
    """A producer of each codec, and a default consumer before and after compaction."""
    values = list(_events())
    with servers.lakestream() as broker:

        def replay(topic):
            before, cpu = broker.metric(_FETCHED), rig.cpu_seconds(broker)
            rig.replay(broker, topic, 1, len(values), values)
            return broker.metric(_FETCHED) - before, rig.cpu_seconds(broker) - cpu

        loads = {c: {"compression.type": c} for c in ("none", "zstd", "gzip", "lz4", "snappy")}
        loads["zstd in 16 KiB batches"] = loads["zstd"] | {"batch.size": 16 * KIB}
        for name, settings in loads.items():
            topic = rig.new_topic(broker, 1)
            producer = Producer({"bootstrap.servers": broker.address} | settings)
            producer.list_topics(topic, 60)
            for value in values:
                producer.produce(topic, value)
            assert producer.flush(120) == 0
            produced, _ = replay(topic)
            rig.on_engine(broker.stores, compact)
            compacted, cpu = replay(topic)
            yield f"{name}: the values' bytes / a consumer's before", len(values) * KIB / produced
            yield f"{name}: a consumer's bytes after compaction / before", compacted / produced
            yield f"{name}: broker CPU in that replay, s/GiB", cpu / (len(values) * KIB / GIB)


def _batches(numbers):
    """Batches with a 16-byte key for each number, and the key twice as the value."""
    count = len(numbers)
    words = np.repeat(numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15), 2)

    def cells(data, width):
        return pa.Array.from_buffers(pa.binary(width), count, [None, pa.py_buffer(data)])

    columns = {"offset": np.arange(count), "timestamp": np.zeros(count, int)}
    columns |= {"key": cells(words, 16), "value": cells(np.repeat(words, 2), 32)}
    columns |= {"headers": [[]] * count, "flags": np.zeros(count, int)}
    columns |= dict.fromkeys(("producer_id", "producer_epoch", "sequence"), np.full(count, -1))
    table = pa.table(columns).select(arrow.SCHEMA.names).cast(arrow.SCHEMA)
    return [bytes(raw.data) for raw in split_batches(arrow.from_arrow(table, max_batch_bytes=MIB))]


def _fill(broker, topic, keys):
    """Writes each key, and then every fourth again, so that every object loses records."""
    numbers = np.concatenate([np.arange(keys), np.arange(0, keys, 4)])
    with Wire(broker.address) as wire:
        sent = 0
        for at in range(0, len(numbers), _STEP):
            for batch in _batches(numbers[at : at + _STEP]):
                wire.send("Produce", 9, **produce_fields(topic, batch))
                sent += 1
        for _ in range(sent):
            assert wire.receive().responses[0].partition_responses[0].error_code == 0


async def _clean(engine, topic, keys):
    await compact(engine)
    [log_id] = engine.catalog.current.topics[topic].log_ids
    get_range, lengths = engine.objects.get_range, []

    async def counted(key, position, length):
        lengths.append(length)
        return await get_range(key, position, length)

    with mock.patch.object(engine.objects, "get_range", counted):
        cpu, started = time.process_time(), time.perf_counter()
        await maintenance_of(engine).run()
        cpu, seconds = time.process_time() - cpu, time.perf_counter() - started
    offset = left = 0
    while offset < keys + keys // 4:
        table, offset = await engine.reader.records(log_id, offset)
        found = arrow.numbers(table["offset"])
        assert ((found >= keys) | (found % 4 != 0)).all()
        left += len(found)
    assert left == keys
    return {"CPU, s": cpu, "s": seconds, "GETs": len(lengths), "MiB read": sum(lengths) / MIB}


def key_compaction(servers, options):
    """The compactor's own pass, in this process, so that nothing else counts toward its CPU."""
    found = {}
    for keys in (1_000_000, 4_000_000):
        with servers.lakestream() as broker:
            config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
            topic = rig.new_topic(broker, 1, config | rig.STANDARD)
            _fill(broker, topic, keys)
            found[keys] = rig.on_engine(broker.stores, lambda e, t=topic, k=keys: _clean(e, t, k))
        for figure, value in found[keys].items():
            yield f"Key compaction of {keys:,} keys: {figure}", value
    few, many = found.values()
    for figure in ("CPU, s", "GETs", "MiB read"):
        yield (
            f"4 times the keys: times the {figure.removesuffix(', s')}",
            many[figure] / few[figure],
        )


MEASURES = [codecs, key_compaction]

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
