"""Measures consumers that are behind, with librdkafka's default fetch sizes and a slow store.

python -m benchmarks.lagging [--runs 3] [--seconds 6] [MEASURE...]
"""

import asyncio
import contextlib
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Producer

from benchmarks import rig
from benchmarks.rig import RANDOM_VALUES, STANDARD, new_topic, on_engine, produce, replay
from lakestream.api.units import GIB, KIB, MIB
from lakestream.roles.compactor import compaction_of
from tests.support.logs import append, keys_in
from tests.support.proxy import Mode, Proxies
from tests.support.roles import RoleProcess

_CALLS = "lakestream_object_store_call_duration_seconds_count"
_WIDE, _RATE = 200, 12 * MIB


def _gets(broker):
    """Each write of the watermark reads it first, so those GETs equal the PUTs."""
    return broker.metric(_CALLS, call="get") - broker.metric(_CALLS, call="put")


def _produce_steadily(broker, topic, seconds):
    errors = []
    settings = {"delivery.report.only.error": True, "on_delivery": lambda e, _: errors.append(e)}
    producer = Producer({"bootstrap.servers": broker.address, **settings})
    producer.list_topics(topic, 60)
    count, started = int(seconds * _RATE / KIB) // _WIDE * _WIDE, time.monotonic()
    for sent in range(count):
        if not sent % (4 * _WIDE):
            producer.poll(max(started + sent * KIB / _RATE - time.monotonic(), 0))
        while True:
            with contextlib.suppress(BufferError):
                producer.produce(
                    topic, RANDOM_VALUES[sent % len(RANDOM_VALUES)], None, sent % _WIDE
                )
                break
            producer.poll(0.005)
    assert producer.flush(120) == 0 and not errors, errors[:1]
    return count


def wide(servers, options):
    """A backlog on 200 partitions that no compactor has touched and no cache holds."""
    name = f"Lagging on {_WIDE} uncompacted partitions"
    with servers.lakestream() as broker:
        topic = new_topic(broker, _WIDE, STANDARD)
        count = _produce_steadily(broker, topic, 3 * options.seconds)
        objects = len(on_engine(broker.stores, lambda engine: keys_in(engine, "wal")))
        broker.restart()
        gets = _gets(broker)
        with servers.cpu(broker) as used, rig.store_traffic(broker.stores) as traffic:
            rate = replay(broker, topic, _WIDE, count)
        gets = _gets(broker) - gets
        yield f"{name}, MiB/s", rate
        yield f"{name}, GETs/GiB", gets / (count * KIB / GIB)
        yield f"{name}, GETs for each WAL object", gets / objects
        yield f"{name}, bytes read for each byte", traffic.bytes("GET", "wal") / (count * KIB)
        yield f"{name}: broker CPU, s/GiB", used["broker"] / (count * KIB / GIB)

        def read_later(seconds):
            time.sleep(seconds)
            return replay(broker, topic, _WIDE, count // 2 // _WIDE * _WIDE)

        gets = _gets(broker)
        with ThreadPoolExecutor(4) as threads:
            yield f"{name}, four consumers, slowest, MiB/s", min(threads.map(read_later, range(4)))
        yield f"{name}, four consumers, GETs/GiB", (_gets(broker) - gets) / (2 * count * KIB / GIB)
        yield f"{name}: broker peak, MiB", rig.peak_mib(broker)


def _replays(servers, options, partitions, compacted):
    name = f"Replay of {partitions} {'compacted' if compacted else 'uncompacted'}"
    name += " partitions" if partitions > 1 else " partition"
    with servers.lakestream(delay=0) as writer, Proxies() as proxies:
        topic, stores = new_topic(writer, partitions, STANDARD), writer.stores
        _, _, count = produce(writer, topic, partitions, records=int(options.seconds * 128) * 1024)
        writer.stop()
        if compacted:
            on_engine(stores, lambda engine: compaction_of(engine).run())
        rates = []
        for delay in (0, 0.1):
            proxy = proxies.to(servers.minio.port, delay)
            proxy.set(Mode.SLOW)
            through = stores.environment | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.port}"}
            with RoleProcess("broker", dataclasses.replace(stores, environment=through)) as broker:
                gets = _gets(broker)
                with servers.cpu(broker) as used:
                    rates.append(replay(broker, topic, partitions, count))
                gets, peak = _gets(broker) - gets, rig.peak_mib(broker)
            yield f"{name} at {1000 * delay:.0f} ms, MiB/s", rates[-1]
    yield f"{name} at 100 ms, % of its rate at 0", 100 * rates[1] / rates[0]
    yield f"{name}, GETs/GiB", gets / (count * KIB / GIB)
    yield f"{name}: broker CPU, s/GiB", used["broker"] / (count * KIB / GIB)
    yield f"{name}: broker peak, MiB", peak


def replay_of_one(servers, options):
    yield from _replays(servers, options, 1, compacted=True)


def replay_of_sixteen(servers, options):
    yield from _replays(servers, options, 16, compacted=True)


def replay_of_wal(servers, options):
    yield from _replays(servers, options, 1, compacted=False)


def inline(servers, options):
    """One record in each inline entry, as a producer with one request in flight leaves them."""
    values = [value[:100] for value in RANDOM_VALUES]
    partitions, count = 4, int(options.seconds * 250) * 4

    async def fill(engine):
        log_ids = engine.catalog.current.topics[topic].log_ids
        for at in range(0, count, partitions):
            sent = (values[(at + place) % len(values)] for place in range(partitions))
            await asyncio.gather(*map(append, [engine] * partitions, log_ids, sent))

    with servers.lakestream() as broker:
        topic = new_topic(broker, partitions, {"lakestream.profile": "LowLatency"})
        on_engine(broker.stores, fill)
        with servers.cpu(broker) as used:
            rate = replay(broker, topic, partitions, count, values)
    yield "Lagging on inline entries, entries a second", rate * MIB / len(values[0])
    yield "Lagging on inline entries, entries a broker CPU second", count / used["broker"]


MEASURES = wide, replay_of_one, replay_of_sixteen, replay_of_wal, inline


if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
