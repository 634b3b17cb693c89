"""Producers that nobody tuned, on a topic with the default profile and on a Standard one.

python -m benchmarks.clients [--runs 3] [--seconds 6] [--scale 1] [MEASURE...]
"""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import perf_tools, rig
from benchmarks.perf_tools import Intake, flood, light_java
from benchmarks.rig import STANDARD, new_topic, percentile, trickle
from lakestream.api.units import KIB, MIB
from tests.support.roles import RoleProcess

# What a Connect worker sets for a source connector's producer.
CONNECT = {
    "max.in.flight.requests.per.connection": 1,
    "enable.idempotence": "false",
    "delivery.timeout.ms": 2**31 - 1,
    "max.block.ms": 2**63 - 1,
}


def _database(name, load, seconds, size):
    """`seconds` is how long the producers sent, and `size` the bytes that they sent."""
    yield f"{name}: database commits a second", load.commits / seconds
    yield f"{name}: PostgreSQL CPU, % of a core", 100 * load.cpu_seconds / seconds
    yield f"{name}: PostgreSQL WAL, MiB/s", load.wal_bytes / MIB / seconds
    yield f"{name}: PostgreSQL WAL, bytes for each byte sent", load.wal_bytes / size


def _bursts(name, servers, options, records, on_standard, settings=None):
    """The Standard topic gets fewer records, so that the two bursts last about as long."""
    records, on_standard = (round(count * options.scale) for count in (records, on_standard))
    with servers.lakestream() as broker:
        topic = new_topic(broker, 1)
        with servers.database_load() as load, servers.cpu(broker) as used:
            default = perf_tools.burst(broker, topic, records, settings)
        standard = perf_tools.burst(broker, new_topic(broker, 1, STANDARD), on_standard, settings)
    seconds = default.acknowledged / default.rate
    yield f"{name}, records/s", default.rate
    yield f"{name}, Standard, records/s", standard.rate
    yield f"{name}, times Standard", default.rate / standard.rate
    yield f"{name}: records of {records:,} that expired or failed", default.failed
    yield f"{name}: broker CPU, % of a core", 100 * used["broker"] / seconds
    yield from _database(name, load, seconds, default.acknowledged * KIB)


def java_defaults(servers, options):
    yield from _bursts("Java producer with its defaults", servers, options, 60_000, 2400)


def one_in_flight(servers, options):
    yield from _bursts("One request in flight", servers, options, 20_000, 480, CONNECT)


def librdkafka(servers, options):
    def sent(config, mib, idempotent):
        topic, records = new_topic(broker, 1, config), round(mib * 1024 * options.scale)
        settings = {"enable.idempotence": idempotent}
        with servers.database_load() as load:
            rate, _, count = rig.produce(broker, topic, 1, records=records, settings=settings)
        assert rig.stored(broker, topic) == count
        rig.replay(broker, topic, 1, count)
        return rate, load, count * KIB

    name = "Idempotent librdkafka"
    with servers.lakestream() as broker:
        rate, load, size = sent(None, 80, True)
        standard, *_ = sent(STANDARD, 24, True)
        plain, *_ = sent(None, 240, False)
    yield f"{name}, MiB/s", rate
    yield f"{name}, Standard, MiB/s", standard
    yield f"{name}, times Standard", rate / standard
    yield "librdkafka without idempotence, MiB/s", plain
    yield from _database(name, load, size / MIB / rate, size)


def trickle_puts(servers, options):
    """20 records a second on 16 partitions, for two of the compactor's passes.

    Each profile has a cluster of its own, and they run at the same time.
    """
    seconds = 10 * options.seconds

    def puts(broker, config):
        topic = new_topic(broker, 16, config)
        # This also moves the compactor's passes away from the edges of the minute.
        sent = len(trickle(broker, topic, options.seconds, rate=20))
        with rig.store_traffic(broker.stores) as traffic:
            sent += len(trickle(broker, topic, seconds, rate=20))
        assert rig.stored(broker, topic) == sent
        return [60 / seconds * traffic.requests("PUT", folder) for folder in (None, "wal")]

    with contextlib.ExitStack() as stack:
        brokers = [stack.enter_context(servers.lakestream()) for _ in range(2)]
        for broker in brokers:
            stack.enter_context(RoleProcess("compactor", broker.stores))
        with ThreadPoolExecutor() as threads:
            default, standard = threads.map(puts, brokers, (None, STANDARD))
    for name, (total, of_wal) in (("A trickle", default), ("A trickle, Standard", standard)):
        yield f"{name}: PUTs a minute, compactor included", total
        yield f"{name}: PUTs a minute of WAL objects", of_wal
    yield "A trickle: PUTs, times Standard", default[0] / standard[0]


def trickle_beside_heavy(servers, options):
    """200 records a second, alone and beside a Java producer that sends all that it can."""
    with servers.lakestream() as broker:
        topic = new_topic(broker)
        trickle(broker, topic, 1)
        with servers.database_load() as load:
            waits = trickle(broker, topic, options.seconds)
    yield "A trickle alone: acknowledgement p99, ms", percentile(waits, 0.99)
    yield from _database("A trickle alone", load, options.seconds, len(waits) * KIB)
    for name, variables in (("", {}), (", inline rate 2Mi", {"INLINE_RATE": "2Mi"})):
        with servers.lakestream(**variables) as broker:
            topic, heavy = new_topic(broker), [new_topic(broker, 1)]
            with flood(broker, heavy, command=light_java):
                sent = len(trickle(broker, topic, options.seconds / 2))
                with Intake(broker, heavy) as intake:
                    waits = trickle(broker, topic, options.seconds)
            assert rig.stored(broker, topic) == sent + len(waits)
        figure = f"A trickle beside a heavy producer{name}"
        yield f"{figure}: acknowledgement p99, ms", percentile(waits, 0.99)
        yield f"{figure}: the heavy one, MiB/s", intake.mib_a_second


def inline_budget(servers, options):
    """Four Java producers with their defaults, each on a partition of its own."""
    for case, rate, config, variables in (
        ("at 1,000 records/s each", 1000, None, {}),
        ("unthrottled", None, None, {}),
        ("unthrottled, inline rate 2Mi", None, None, {"INLINE_RATE": "2Mi"}),
        ("unthrottled, inline rate 32Mi", None, None, {"INLINE_RATE": "32Mi"}),
        ("unthrottled, Standard", None, STANDARD, {}),
    ):
        with servers.lakestream(**variables) as broker:
            topics = [new_topic(broker, 1, config) for _ in range(4)]
            with flood(broker, topics, rate=rate, command=light_java):
                time.sleep(options.seconds / 2)
                with (
                    servers.database_load() as load,
                    rig.store_traffic(broker.stores) as traffic,
                    Intake(broker, topics) as intake,
                ):
                    time.sleep(options.seconds)
        name = f"Four Java producers {case}"
        yield f"{name}, MiB/s", intake.mib_a_second
        yield f"{name}: into WAL objects, MiB/s", traffic.bytes("PUT", "wal") / MIB / intake.seconds
        yield f"{name}: PUTs a second", traffic.requests("PUT") / intake.seconds
        yield from _database(name, load, intake.seconds, intake.bytes)


MEASURES = (
    *(java_defaults, one_in_flight, librdkafka),
    *(trickle_puts, trickle_beside_heavy, inline_budget),
)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
