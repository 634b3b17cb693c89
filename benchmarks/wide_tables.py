"""Tables of a wide cluster, and quiet tables beside a busy topic, with real roles.

python -m benchmarks.wide_tables [--runs 3] [MEASURE...]
"""

import asyncio
import time

from confluent_kafka import Producer

from benchmarks import rig
from benchmarks.materialization import declare, lake, policy, reached
from benchmarks.rig import cpu_seconds, on_engine
from lakestream.api.policy import Commit, Framework, MaterializationPolicy
from lakestream.api.units import MIB
from tests.support.roles import RoleProcess
from tests.support.waiting import until

PARTITIONS, TRAFFIC_SECONDS, FLUSH_SECONDS = 2000, 4, 0.2
QUIET_TABLES, BUSY_MIB = 8, 400
EACH_SECOND = Framework(commit=Commit(interval="1s"))


def calls(process, call):
    return process.metric("lakestream_object_store_call_duration_seconds_count", call=call)


def commits(compactor):
    return compactor.metric("lakestream_table_commit_duration_seconds_count")


def connected(broker, topic):
    producer = Producer({"bootstrap.servers": broker.address})
    producer.list_topics(topic, 60)
    return producer


def wide(servers, options):
    """A record for each partition in each flush. Timed from the last acknowledgement.

    The table commits each second, or the figure would be the rest of its interval. The first
    commit, which imports the sink and makes the table, is left out.
    """
    rounds, errors = round(TRAFFIC_SECONDS / FLUSH_SECONDS), []
    fields = {
        "config": rig.STANDARD,
        "policy": MaterializationPolicy("lake", framework=EACH_SECOND),
    }
    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores) as compactor,
        lake(broker) as db,
    ):
        streams = on_engine(broker.stores, lambda e: declare(e, ["wide"], PARTITIONS, **fields))
        producer = connected(broker, "wide")

        def send(turn, partitions):
            for partition in range(partitions):
                value = b'{"turn": %d, "text": "%s"}' % (turn, b"x" * 80)
                producer.produce("wide", value, None, partition, lambda e, _: errors.append(e))

        async def measure(engine):
            send(0, 1)
            await asyncio.to_thread(producer.flush, 60)
            await reached(engine, streams, "materialized")
            puts, gets = calls(compactor, "put"), calls(compactor, "get")
            cpu, files, started = cpu_seconds(compactor), table_files(), time.monotonic()
            for turn in range(1, rounds + 1):
                send(turn, PARTITIONS)
                await asyncio.sleep(started + turn * FLUSH_SECONDS - time.monotonic())
            assert await asyncio.to_thread(producer.flush, 120) == 0 and not any(errors)
            sent = time.monotonic()
            await reached(engine, streams, "materialized")
            return {
                "until the last acknowledgement, s": sent - started,
                "from then to the table, s": time.monotonic() - sent,
                "compactor CPU, s": cpu_seconds(compactor) - cpu,
                "compactor PUTs": calls(compactor, "put") - puts + table_files() - files,
                "compactor GETs": calls(compactor, "get") - gets,
                "compactor peak, MiB": rig.peak_mib(compactor),
            }

        def table_files():
            bucket = broker.stores.storage.split("/")[2]
            found = servers.minio.client().list_objects_v2(Bucket=bucket, Prefix="tables/")
            return found["KeyCount"]

        figures = on_engine(broker.stores, measure)
        query = "SELECT count(*), count(DISTINCT (turn, __partition)) FROM lake.shop.wide"
        assert db.execute(query).fetchone() == (rounds * PARTITIONS + 1,) * 2
        producer.close()
    for figure, value in figures.items():
        yield f"{TRAFFIC_SECONDS} s on {PARTITIONS:,} partitions: {figure}", value


def quiet(servers, options):
    """Tables that each get a trickle at an interval of 10 minutes, after their first commit."""
    topics = [f"quiet_{number}" for number in range(QUIET_TABLES)]

    def trickle(stop):
        while not stop.wait(0.5):
            send()

    def send():
        for topic in topics:
            producer.produce(topic, b'{"id": 1}')
        assert producer.flush(60) == 0

    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores, INTERVAL="10m") as compactor,
        lake(broker) as db,
    ):
        streams = on_engine(broker.stores, lambda e: declare(e, topics, 1, policy=policy()))
        producer, busy = connected(broker, topics[0]), rig.new_topic(broker)
        send()
        on_engine(broker.stores, lambda engine: reached(engine, streams, "materialized"))
        before = commits(compactor)
        with rig.beside(trickle):
            rig.produce(broker, busy, 16, records=BUSY_MIB * 1024)
            compacted = "lakestream_compacted_bytes_total"
            until(lambda: compactor.metric(compacted) > BUSY_MIB * MIB / 2, timeout=120)
        producer.close()
        for topic in topics:
            assert db.execute(f"SELECT count(*) FROM lake.shop.{topic}").fetchone()[0] >= 1
        figure = f"Commits of {QUIET_TABLES} quiet tables beside {BUSY_MIB} MiB of another topic"
        yield figure, commits(compactor) - before


MEASURES = [wide, quiet]

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
