"""Produce without a producer id: valid batches, damaged ones, and the rules of a topic."""

import struct

from kafka.record.legacy_records import LegacyRecordBatchBuilder

from tests.ecosystem.kafka.differential.compare import CLOSED, known_code
from tests.ecosystem.kafka.differential.pair import NO_SUCH_ID
from tests.ecosystem.kafka.differential.records import (
    YESTERDAY,
    fetch,
    produce,
    produce_fields,
    some_batch,
    some_records,
)
from tests.support.batches import CODECS, client_batch, resealed, with_body

DAY = 86_400_000


def edited(batch, position, layout, value):
    batch = bytearray(batch)
    struct.pack_into(layout, batch, position, value)
    return resealed(batch)


def old_format(magic):
    builder = LegacyRecordBatchBuilder(magic=magic, compression_type=0, batch_size=1000)
    builder.append(0, YESTERDAY, None, b"v" * 60)
    return bytes(builder.build())


def at(timestamp):
    return client_batch([(timestamp, b"k", b"v", ())])


GOOD = client_batch([(YESTERDAY, b"k", b"v", ())] * 2)
ODD = {  # Kafka never responds to records that are null.
    "empty": b"",
    "a few bytes": GOOD[:10],
    "cut short": GOOD[:-1],
    "two batches": GOOD * 2,
    "bytes after the batch": GOOD + b"xyz",
    "wrong checksum": GOOD[:-1] + b"\x01",
    "tiny length": GOOD[:8] + struct.pack(">i", 5) + GOOD[12:],
    "unknown format": GOOD[:16] + b"\x03" + GOOD[17:],
    "format 0": old_format(0),
    "format 1": old_format(1),
    "base offset": edited(GOOD, 0, ">q", 5),
    "leader epoch": edited(GOOD, 12, ">i", 5),
    "unknown codec": edited(GOOD, 21, ">h", 6),
    "append time": edited(GOOD, 21, ">h", 8),
    "control": edited(GOOD, 21, ">h", 32),
    "wrong last offset": edited(GOOD, 23, ">i", 5),
    "wrong max timestamp": edited(GOOD, 35, ">q", -1),
    "no records": edited(edited(GOOD[:61], 57, ">i", 0), 23, ">i", -1),
    "fewer records": edited(edited(GOOD, 57, ">i", 3), 23, ">i", 2),
    "more records": edited(edited(GOOD, 57, ">i", 1), 23, ">i", 0),
    "not gzip": with_body(GOOD, b"not gzip", 1),
    "no timestamp": at(-1),
    "negative timestamp": at(-5),
    "next week": at(YESTERDAY + 8 * DAY),
}


def odd(row, kafka, ours, *labels):
    """A difference for each of these batches of `ODD`."""

    def sent(label):
        return lambda found: (
            found.request["topic_data"][0]["partition_data"][0]["records"] == ODD[label]
        )

    return [known_code(row, "Produce", kafka, ours, sent(label)) for label in labels]


DIFFERENCES = [
    known_code("Record formats", "Produce", CLOSED, "NONE", lambda found: found.version < 3),
    known_code(
        "zstd", "Produce", "UNSUPPORTED_COMPRESSION_TYPE", "NONE", lambda found: found.version < 7
    ),
    *odd(
        "Record formats", "INVALID_RECORD", "UNSUPPORTED_FOR_MESSAGE_FORMAT", "format 0", "format 1"
    ),
    *odd("Future timestamps", "INVALID_TIMESTAMP", "NONE", "next week"),
    *odd("Malformed batches", "INVALID_RECORD", "CORRUPT_MESSAGE", "a few bytes", "cut short"),
    *odd(
        "Malformed batches", "UNKNOWN_SERVER_ERROR", "CORRUPT_MESSAGE", "unknown codec", "not gzip"
    ),
    *odd("Malformed batches", "CORRUPT_MESSAGE", "INVALID_RECORD", "tiny length"),
    *odd(
        "Malformed batches",
        "NONE",
        "INVALID_RECORD",
        "bytes after the batch",
        "append time",
        "negative timestamp",
    ),
    *odd("Malformed batches", "INVALID_RECORD", "NONE", "base offset"),
]


def valid(run):
    topic = run.topic(2)
    for _ in range(12):
        version = run.version("Produce", 3)
        codecs = [codec for codec in CODECS if codec != "zstd" or version >= 7]
        batches = [(p, some_batch(run, codecs)) for p in run.shuffled(0, 1, 2, -1)[:3]]
        fields = produce_fields(topic, *batches, acks=run.random.choice([1, -1]))
        run.ask("Produce", version, **fields)
    fetch(run, topic, {"partition": 0}, {"partition": 1})


def odd_requests(run):
    topic = run.topic()
    for other in ((run.name(), NO_SUCH_ID), ("a b", bytes(16))):
        produce(run, other, GOOD, up_to=12)
        produce(run, other, GOOD, since=13)
    for acks in (2, -2):
        produce(run, topic, GOOD, acks=acks)
    for version in range(3):
        run.ask("Produce", version, **produce_fields(topic, (0, old_format(version // 2))))
    produce(run, topic, some_batch(run, ["zstd"]), since=3, up_to=6)


def odd_batches(run):
    topic = run.topic(len(ODD))  # Where only one of the two stores a batch, no other is affected.
    for partition, batch in run.shuffled(*enumerate(ODD.values())):
        produce(run, topic, batch, partition)


def rules(run):
    topic = run.topic(config={"max.message.bytes": len(GOOD)})
    for batch in run.shuffled(GOOD, client_batch([(YESTERDAY, b"k", b"vv", ())] * 2)):
        produce(run, topic, batch)
    topic = run.topic(config={"max.decompressed.message.bytes": 100})
    for size in range(88, 98):
        produce(run, topic, client_batch([(YESTERDAY, None, bytes(size), ())], "gzip"))
    produce(run, topic, client_batch([(YESTERDAY, None, bytes(200), ())]))
    topic = run.topic(config={"cleanup.policy": "compact"})
    for codec in ("none", "lz4"):
        records = run.shuffled(*some_records(run), (YESTERDAY, None, b"v", ()))
        produce(run, topic, client_batch(records, codec), since=8)
    limits = {f"message.timestamp.{side}.max.ms": 2 * DAY for side in ("before", "after")}
    topic = run.topic(config=limits)
    for days in run.shuffled(-2, 0, 2, 4):
        records = run.shuffled(*some_records(run), (YESTERDAY + days * DAY, b"k", b"v", ()))
        produce(run, topic, client_batch(records), since=8)
    codec = run.random.choice(["uncompressed", "gzip", "snappy", "lz4", "zstd"])
    for config in ({"message.timestamp.type": "LogAppendTime"}, {"compression.type": codec}):
        topic = run.topic(config=config)
        for _ in range(3):
            produce(run, topic, some_batch(run))
        fetch(run, topic)


def play(run):
    for step in run.shuffled(valid, odd_requests, odd_batches, rules):
        step(run)
