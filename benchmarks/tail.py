"""What consumers at the end of their logs cost: idle groups, and one that is wide and mostly idle.

python -m benchmarks.tail [MEASURE ...]
"""

import collections
import contextlib
import re
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks import rig
from tests.support.roles import RoleProcess

GROUPS, WIDE = 100, 2000
AUTO_COMMIT_SECONDS = 5
INLINE = {"lakestream.profile": "LowLatency"}
# By the first pattern that a statement matches.
_SOURCES = {
    "BEGIN and COMMIT": r"^(BEGIN|COMMIT|ROLLBACK)",
    "groups": r"\bgroups\b|\bgroup_",
    "logs": r"\blogs\b|\blog_",
    "the rest": "",
}


@contextlib.contextmanager
def _logged_broker(servers):
    """A broker whose statements PostgreSQL writes to its log."""
    with servers.stores() as stores:
        database = stores.metadata.rpartition("/")[2]
        servers.postgres.execute(f"ALTER DATABASE {database} SET log_statement = 'all'")
        with RoleProcess("broker", stores) as broker:
            yield broker


def _statements(log):
    found = re.findall(r"LOG:  (?:statement|execute [^:]*): (.*(?:\n\t.*)*)", log)
    return collections.Counter(
        next(source for source, pattern in _SOURCES.items() if re.search(pattern, statement))
        for statement in found
    )


def _receive_one_each(consumers, value):
    waiting, deadline = list(consumers), time.monotonic() + 120
    while waiting:
        assert time.monotonic() < deadline, f"{len(waiting)} consumers got nothing"
        for consumer in list(waiting):
            if message := consumer.poll(0):
                assert message.value() == value, message.error()
                waiting.remove(consumer)
        time.sleep(0.05)


def _consuming(broker, topic, partitions):
    """Consumes for the length of a block. Its result is the age of each record, in ms."""

    def consume(stop):
        ages = []
        with rig.reader(broker, topic, partitions) as consumer:
            while (message := consumer.poll(1)) or not stop.is_set():
                ages += [rig.age_ms(message)] if message else []
        return ages

    return rig.beside(consume)


def idle_groups(servers, options):
    """librdkafka with its defaults. Then each also repeats its commit, as Java's does."""
    with _logged_broker(servers) as broker, contextlib.ExitStack() as stack:
        topic = rig.new_topic(broker, 4)
        client = {"bootstrap.servers": broker.address}
        consumers = []

        def deliver(value):
            producer = Producer(client)
            producer.produce(topic, value, partition=0)
            assert producer.flush(60) == 0
            _receive_one_each(consumers, value)

        for number in range(GROUPS):
            settings = {"group.id": f"group-{number}", "auto.offset.reset": "earliest"}
            consumers.append(stack.enter_context(contextlib.closing(Consumer(client | settings))))
            consumers[-1].subscribe([topic])
            time.sleep(3 / GROUPS)  # Spreads the heartbeats over their interval.
        deliver(b"first")
        time.sleep(AUTO_COMMIT_SECONDS)

        for load, commits in (("100 idle groups", False), ("with repeated commits", True)):
            for measured in (False, True) if commits else (True,):
                logged, started = len(servers.postgres.log()), time.monotonic()
                with servers.cpu(broker) as cpu:
                    for consumer in consumers:
                        assert consumer.poll(AUTO_COMMIT_SECONDS / GROUPS) is None
                        if commits:
                            consumer.commit(offsets=[TopicPartition(topic, 0, 1)])
                seconds = time.monotonic() - started
                if measured:
                    counts = _statements(servers.postgres.log()[logged:])
                    yield f"{load}, SQL statements a second", counts.total() / seconds
                    for source in _SOURCES:
                        yield f"{load}, of them: {source}", counts[source] / seconds
                    yield f"{load}, broker's % of a core", 100 * cpu["broker"] / seconds
        deliver(b"last")


def wide_consumer(servers, options):
    """One consumer of 2,000 partitions: idle, and then with ten records a second in one of them."""
    with servers.lakestream() as broker:
        topic = rig.new_topic(broker, WIDE, INLINE)

        def fetches():
            return broker.metric("lakestream_kafka_request_duration_seconds_count", api="Fetch")

        with _consuming(broker, topic, WIDE) as result:
            while fetches() < 6:
                time.sleep(0.5)
            before = fetches()
            with servers.cpu(broker) as cpu:
                time.sleep(options.seconds)
            yield (
                "2,000 idle partitions, broker CPU ms a fetch",
                1000 * cpu["broker"] / (fetches() - before),
            )
            before = fetches()
            with servers.cpu(broker) as cpu:
                sent = rig.trickle(broker, topic, options.seconds, rate=10, partitions=1)
            yield (
                "One of 2,000 grows, broker CPU ms a fetch",
                1000 * cpu["broker"] / (fetches() - before),
            )
        assert len(result[0]) == len(sent)
        yield "One of 2,000 grows, end to end p50 ms", rig.percentile(result[0], 0.5)


def across_brokers(servers, options):
    """200 records a second, which one broker takes and another serves."""
    with servers.stores() as stores, contextlib.ExitStack() as stack:
        near, far = (
            stack.enter_context(RoleProcess("broker", stores, number, ZONE=zone))
            for number, zone in enumerate("ab")
        )
        near.client, far.client = "zone_id=a", "zone_id=b"
        topic = rig.new_topic(near, 4, INLINE)

        with _consuming(far, topic, 4) as result:
            time.sleep(2)
            sent = rig.trickle(near, topic, options.seconds, partitions=4)
        assert len(result[0]) == len(sent)
        assert not near.metric("lakestream_kafka_fetched_bytes_total")
        for share in (0.5, 0.99):
            yield (
                f"Across brokers, end to end p{100 * share:.0f} ms",
                rig.percentile(result[0], share),
            )


MEASURES = (idle_groups, wide_consumer, across_brokers)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__)
