"""How soon writes resume after a fault, and whether a long run levels off.

python -m benchmarks.resilience resume [--runs 5]
python -m benchmarks.resilience soak [--minutes 20]
"""

import argparse
import collections
import contextlib
import itertools
import signal
import tempfile
import time
from pathlib import Path

import psutil
import sqlalchemy as sa
from confluent_kafka import Producer

from benchmarks import rig
from tests.chaos.cluster import PARTITIONS, Cluster
from tests.chaos.history import History
from tests.chaos.workload import Workload
from tests.support.proxy import Mode
from tests.support.waiting import until


@contextlib.contextmanager
def started():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        cluster = Cluster(stack, Path(folder))
        until(lambda: all(node.answers() for node in cluster.nodes), timeout=300)
        yield cluster


def resume(options):
    """The seconds until a record sent after the moment is acknowledged on every partition."""
    newest = collections.defaultdict(float)  # When each partition's last acknowledged was sent.
    partitions = [(topic, n) for topic, count in PARTITIONS.items() for n in range(count)]

    def note(error, message):
        assert error is None, error
        newest[message.topic(), message.partition()] = float(message.key())

    def write(stop):
        for topic, number in itertools.cycle(partitions):
            value = b'{"id": 1, "key": 1}'
            producer.produce(topic, value, str(time.monotonic()), number, on_delivery=note)
            producer.poll(0)
            if stop.wait(0.01):
                return producer.flush(60)
        return None

    def seconds_to_resume():
        moment = time.monotonic()
        until(lambda: all(newest[partition] > moment for partition in partitions), timeout=120)
        return time.monotonic() - moment

    def broker_dies():
        # One that the producer is writing to: the death of any other costs it nothing.
        leader = producer.list_topics("orders", 60).topics["orders"].partitions[0].leader
        broker = cluster.brokers[leader]
        seconds_to_resume()
        broker.wanted = False
        broker.signal(signal.SIGKILL)
        seconds = seconds_to_resume()
        broker.wanted = True
        until(broker.answers)
        return seconds

    def outage(server):
        with server.down():
            time.sleep(10)
        return seconds_to_resume()

    def black_hole(store):
        for mode, seconds in ((Mode.BLACK_HOLE, 10), (Mode.HEALTHY, 0)):
            for node in cluster.nodes:
                getattr(node, store).set(mode)
            time.sleep(seconds)
        return seconds_to_resume()

    faults = {
        "A broker is killed": broker_dies,
        "PostgreSQL returns after 10 s": lambda: outage(cluster.postgres),
        "MinIO returns after 10 s": lambda: outage(cluster.minio),
        "The network to PostgreSQL returns after 10 s": lambda: black_hole("database"),
        "The network to MinIO returns after 10 s": lambda: black_hole("bucket"),
    }
    with started() as cluster:
        producer = Producer({"bootstrap.servers": cluster.bootstrap, "enable.idempotence": True})
        with rig.beside(write):
            for name, fault in faults.items():
                samples = []
                for _ in range(options.runs):
                    seconds_to_resume()
                    time.sleep(2)
                    samples.append(fault())
                print(f"| {name} | {rig.summary(samples)} |", flush=True)


def soak(options):
    """The fault tests' workload without faults, with a topic deleted and made again each minute."""

    def rows(connection):
        names = sa.inspect(connection).get_table_names()
        count = sa.select(sa.func.count())
        return {name: connection.scalar(count.select_from(sa.table(name))) for name in names}

    print("minute | MiB of each role | descriptors | connections | metadata rows", flush=True)
    with started() as cluster, Workload(cluster.bootstrap, History(), 1) as workload:
        for minute in range(1, options.minutes + 1):
            with workload.topic_deleted():
                time.sleep(60)
            processes = [psutil.Process(node.process.pid) for node in cluster.nodes]
            memory = [process.memory_info().rss >> 20 for process in processes]
            descriptors = sum(process.num_fds() for process in processes)
            [(connections,)] = cluster.postgres.execute("SELECT count(*) FROM pg_stat_activity")
            counts = collections.Counter(cluster.run(lambda engine: engine.metadata.read(rows)))
            table = f"{counts.total()} {dict(counts.most_common(3))}"
            print(minute, memory, descriptors, connections, table, sep=" | ", flush=True)
    assert not workload.failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["resume", "soak"])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--minutes", type=int, default=20)
    options = parser.parse_args()
    {"resume": resume, "soak": soak}[options.measure](options)


if __name__ == "__main__":
    main()
