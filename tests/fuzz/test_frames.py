"""Damaged and senseless Kafka requests, for the codec and for a live broker."""

import contextlib
import logging
import socket

import pytest

from lakestream.kafka.wire import codec
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch, client_records
from tests.support.brokers import ThreadBroker, buffered_bytes
from tests.support.messages import VERSIONS, sample
from tests.support.mutation import mutate, rounds
from tests.support.waiting import until
from tests.support.wire import Wire, framed, request_frame

RECORDS = client_batch([(1, b"k", b"v", [("h", None)])])
SMALL = [-3, -2, -1, 0, 0, 0, 1, 1, 2, 4]
CHOICES = {
    "string": ["target", "target", "other", "", "retention.ms", "1", "a\x00b", "é" * 300],
    "records": [RECORDS, RECORDS[:30], b"", None],
    "int8": [*SMALL, 127, -128],
    "int16": [*SMALL, 2**15 - 1],
    "int32": [*SMALL, 2**31 - 1, -(2**31)],
    "int64": [*SMALL, 2**63 - 1, -(2**63)],
    "max_wait_ms": [-1, 0, 1],
}


def test_the_codec_decodes_or_refuses():
    outcomes = set()
    for rng in rounds(4000):
        api, version = rng.choice(VERSIONS)
        name = f"{api.name}Request"
        valid = b"".join(codec.encode(name, version, sample(rng, name, version)))
        try:
            codec.decode(name, version, memoryview(mutate(rng, valid)), 0)
            outcomes.add("decoded")
        except codec.Malformed:
            outcomes.add("refused")
    assert outcomes == {"decoded", "refused"}


@pytest.mark.parametrize("damaged", [False, True], ids=["senseless", "damaged"])
def test_a_broker_answers_or_hangs_up_and_keeps_nothing(embedded_stores, caplog, damaged):
    answers = 0
    with ThreadBroker(embedded_stores) as broker, Wire(broker.address) as bystander:
        bystander.create_topic("bystander")
        for number, rng in enumerate(rounds(600)):
            if number % 50 == 0:
                target = {"name": "target", "num_partitions": 2, "replication_factor": 1}
                bystander.call("CreateTopics", 7, topics=[target])
            api, version = rng.choice(VERSIONS)
            fields = sample(rng, f"{api.name}Request", version, CHOICES)
            frame = request_frame(api.name, version, fields)
            with Wire(broker.address) as wire, contextlib.suppress(OSError):
                wire.socket.sendall(framed(mutate(rng, frame[4:])) if damaged else frame)
                wire.socket.shutdown(socket.SHUT_WR)
                answers += not wire.is_closed_by_broker()
        assert bystander.produce("bystander", RECORDS).error_code == Code.NONE
        assert len(client_records(bystander.fetch("bystander", 0).records)) == 1
        until(
            lambda: (
                not any(
                    map(
                        buffered_bytes, ("produce", "request", "small_request", "answer", "listing")
                    )
                )
            )
        )
    assert answers > 50
    assert [r for r in caplog.records if r.levelno >= logging.ERROR] == []
