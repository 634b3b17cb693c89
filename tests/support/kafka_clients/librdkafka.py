"""librdkafka behind the commands that __init__.py describes. Its producer is idempotent."""

import functools
import os
import sys
import threading

from confluent_kafka import Consumer, KafkaException, Producer

BOOTSTRAP = {"bootstrap.servers": sys.argv[1]}


@functools.cache
def producer():
    return Producer({**BOOTSTRAP, "enable.idempotence": True})


@functools.cache
def member(group):
    return Consumer({**BOOTSTRAP, "group.id": group, "auto.offset.reset": "earliest"})


@functools.cache
def subscribed(group, topic):
    member(group).subscribe([topic])
    return member(group)


def checked(error):
    if error:
        raise KafkaException(error)


def produce(topic, *values):
    reports = []
    for value in values:
        producer().produce(topic, value, on_delivery=lambda error, _: reports.append(error))
    while len(reports) < len(values):
        producer().poll(0.1)
    for error in reports:
        checked(error)
    return []


def consume(group, topic, count):
    values = []
    for _ in range(int(count)):
        message = subscribed(group, topic).poll()
        checked(message.error())
        values.append(message.value().decode())
    return values


def commit(group):
    for partition in member(group).commit(asynchronous=False):
        checked(partition.error)
    return []


def answer(number, command, *arguments):
    try:
        run = {"produce": produce, "consume": consume, "commit": commit}[command]
        words = ["ok", *run(*arguments)]
    except Exception as error:
        words = ["error", repr(error)]
    os.write(1, "\t".join([number, *words]).encode() + b"\n")


for line in sys.stdin:
    threading.Thread(target=answer, args=line.rstrip("\n").split("\t"), daemon=True).start()
