"""Producer ids, epochs and sequence numbers."""

from tests.ecosystem.kafka.differential.compare import Known, known_code, with_request
from tests.ecosystem.kafka.differential.records import fetch, produce, some_records
from tests.support.batches import client_batch

DIFFERENCES = [
    known_code("Sequence gaps", "Produce", "OUT_OF_ORDER_SEQUENCE_NUMBER", "NOT_ENOUGH_REPLICAS"),
    known_code(
        "Unknown producers",
        "Produce",
        "NONE",
        "NOT_ENOUGH_REPLICAS",
        with_request("odd'.*'index': 0"),
    ),
    known_code(
        "Malformed batches", "Produce", "NONE", "INVALID_RECORD", with_request("odd'.*'index': 2")
    ),
    Known(
        "Producers' times", "Produce", "log_append_time_ms", ours=-1, when=with_request("resent'")
    ),
    Known("Producers' times", "DescribeProducers", "last_timestamp", ours="now"),
    known_code(
        "Topic names", "DescribeProducers", "INVALID_TOPIC_EXCEPTION", "UNKNOWN_TOPIC_OR_PARTITION"
    ),
]


def new_producer(run, since=0, **fields):
    version = run.version("InitProducerId", since)
    return run.ask("InitProducerId", version, **{"transactional_id": None, **fields})


def batch(run, producer_id, epoch, sequence, count):
    records = some_records(run, count)
    return lambda own: client_batch(
        records, producer=(own("producer_id", producer_id), epoch, sequence)
    )


def describe(run, name, *partitions):
    run.ask("DescribeProducers", topics=[{"name": name, "partition_indexes": [*partitions]}])


def sequences(run):
    topic, producer_id = run.topic(suffix="resent"), new_producer(run)["producer_id"]
    epoch, sequence, sent = 0, 0, []
    moves = ["next"] * 8 + ["retry", "gap", "new epoch", "old epoch", "late start"] * 2
    for move in ("next", "new epoch", *["next"] * 6, "forgotten", *run.shuffled(*moves)):
        count = run.random.randint(1, 3)
        if move == "new epoch":
            epoch, sequence, sent = epoch + 1, 0, []
        if move in ("next", "new epoch"):
            sent.append(records := batch(run, producer_id, epoch, sequence, count))
            sequence += count
        elif move in ("retry", "forgotten"):
            records = sent[0] if move == "forgotten" else run.random.choice(sent[-5:])
        else:
            place = {"gap": (0, sequence + 1), "old epoch": (-1, 0), "late start": (1, 1)}[move]
            records = batch(run, producer_id, epoch + place[0], place[1], count)
        produce(run, topic, records)
    describe(run, topic[0], 0)
    fetch(run, topic)


def odd_requests(run):
    topic, producer_id = run.topic(4, suffix="odd"), new_producer(run)["producer_id"]
    for partition, (epoch, sequence) in enumerate([(0, 5), (0, -1), (-1, 0), (3, 0)]):
        produce(run, topic, batch(run, producer_id, epoch, sequence, 1), partition)
    describe(run, topic[0], 1, 3, 4)
    describe(run, run.name(), 0)
    describe(run, "a b", 0)
    for _ in run.versions["InitProducerId"]:
        new_producer(run)
    for known_id, epoch in ((producer_id, 0), (producer_id, -1), (-1, 0)):
        new_producer(run, since=3, producer_id=known_id, producer_epoch=epoch)


def play(run):
    for step in run.shuffled(sequences, odd_requests):
        step(run)
