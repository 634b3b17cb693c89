"""The backbone's steps: produce orders, find each once in the table, and replay the same bytes."""

import json
import time

from confluent_kafka import Consumer, Producer, TopicPartition

from tests.support import duck
from tests.support.waiting import until


def order(number):
    value = {"id": number, "customer": f"c-{number % 997}", "cents": number * 7 % 10_000}
    return f"order-{number}".encode(), json.dumps(value).encode()


def produce_orders(bootstrap, count, config=None, *, topic="orders", first=0):
    """Returns the key and value that were acknowledged at each (partition, offset)."""
    settings = {"bootstrap.servers": bootstrap, "enable.idempotence": True, "linger.ms": 50}
    producer = Producer(settings | {"queue.buffering.max.messages": count} | (config or {}))
    sent, failures = {}, []

    def delivered(error, message):
        if error:
            failures.append(error)
        else:
            sent[message.partition(), message.offset()] = message.key(), message.value()

    for number in range(first, first + count):
        key, value = order(number)
        producer.produce(topic, value, key, on_delivery=delivered)
    assert producer.flush(120) == 0
    assert failures == []
    assert len(sent) == count
    return sent


def assert_table_has(iceberg_url, sent, s3=None, *, table="lakestream.orders", timeout=120):
    """Waits for the rows, read with DuckDB through Iceberg REST. `s3` holds AWS_* variables."""

    def rows():
        with duck.attach(duck.connect(s3=s3), iceberg_url) as db:
            if db.execute(f"SELECT count(*) FROM lake.{table}").fetchone()[0] < len(sent):
                return None
            columns = "__partition, __offset, __key, id, customer, cents"
            return db.execute(f"SELECT {columns} FROM lake.{table} ORDER BY 1, 2").fetchall()

    found = until(rows, timeout=timeout, what=f"the table {table}", ignoring=duck.duckdb.Error)
    wanted = [
        (*place, key, *json.loads(value).values()) for place, (key, value) in sorted(sent.items())
    ]
    assert len(found) == len(wanted)
    assert next(((f, w) for f, w in zip(found, wanted, strict=True) if f != w), None) is None


def assert_replays(bootstrap, sent, config=None, *, topic="orders", timeout=120):
    """Reads every partition from offset 0 to its end."""
    settings = {"bootstrap.servers": bootstrap, "group.id": "replay", "enable.auto.commit": False}
    consumer = Consumer(settings | {"enable.partition.eof": True} | (config or {}))
    unfinished, read = {partition for partition, _ in sent}, []
    deadline = time.monotonic() + timeout
    try:
        consumer.assign([TopicPartition(topic, partition, 0) for partition in unfinished])
        while unfinished:
            assert time.monotonic() < deadline, f"read only {len(read)} of {len(sent)} records"
            for message in consumer.consume(10_000, 0.2):
                if message.error() is None:
                    place = message.partition(), message.offset()
                    read.append((place, (message.key(), message.value())))
                elif message.error().name() == "_PARTITION_EOF":
                    unfinished.discard(message.partition())
    finally:
        consumer.close()
    assert len(read) == len(sent)
    assert next((entry for entry in read if sent.get(entry[0]) != entry[1]), None) is None
    assert len(dict(read)) == len(sent)
