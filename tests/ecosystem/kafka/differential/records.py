"""Builds the batches and the requests that several families send."""

import time

from tests.support.batches import CODECS, client_batch

# Far enough from now not to be taken for a broker's clock, and too young for retention.
YESTERDAY = (int(time.time()) - 86_400) * 1000


def some_records(run, count=None):
    pick = run.random.choice
    return [
        (
            YESTERDAY + run.random.randrange(1000),
            pick([b"", b"a", b"b"]),
            pick([None, b"", run.random.randbytes(40)]),
            pick([(), (("h", b"1"), ("h", None))]),
        )
        for _ in range(count or run.random.randint(1, 4))
    ]


def some_batch(run, codecs=tuple(CODECS)):
    return client_batch(some_records(run), run.random.choice(codecs))


def produce_fields(topic, *partitions, acks=-1):
    """`topic` is a name and an id, and each of `partitions` an index and its records."""
    data = [{"index": index, "records": records} for index, records in partitions]
    topics = [{"name": topic[0], "topic_id": topic[1], "partition_data": data}]
    return {"acks": acks, "timeout_ms": 60_000, "topic_data": topics}


def produce(run, topic, records, partition=0, since=7, up_to=99, acks=-1):
    """Kafka takes zstd from v7 on."""
    fields = produce_fields(topic, (partition, records), acks=acks)
    return run.ask("Produce", run.version("Produce", since, up_to), **fields)


def fetch(run, topic, *partitions, since=10, up_to=99, **fields):
    """Kafka sends zstd from v10 on."""
    asked = [{"partition_max_bytes": 2**20, **each} for each in partitions or [{}]]
    topics = [{"topic": topic[0], "topic_id": topic[1], "partitions": asked}]
    return run.ask("Fetch", run.version("Fetch", since, up_to), topics=topics, **fields)
