"""A small request cannot fill the broker's memory by growing in its topic's codec."""

import pytest

from lakestream.api.units import MIB
from lakestream.storage.write.writer import WalWriter
from tests.support.batches import client_batch
from tests.support.brokers import unique


@pytest.mark.parametrize("acks", [-1, 0])
def test_a_request_that_grows_is_stored_in_parts_and_keeps_its_place(a, monkeypatch, acks):
    a.create_topic(topic := unique(), 20, {"compression.type": "uncompressed"})
    append, sizes = WalWriter.append, []

    def counted(writer, request, *rest, **named):
        sizes.append(sum(len(valid.data) for _, valid in request))
        return append(writer, request, *rest, **named)

    monkeypatch.setattr(WalWriter, "append", counted)

    def send(acks, partitions, size):
        batch = client_batch([(0, None, bytes(size), ())], "zstd")
        data = [{"index": index, "records": batch} for index in partitions]
        topics = [{"name": topic, "partition_data": data}]
        a.send("Produce", 9, acks=acks, timeout_ms=60_000, topic_data=topics)

    def outcomes():
        found = a.receive().responses[0].partition_responses
        return [(each.error_code, each.base_offset) for each in found]

    send(acks, range(20), 1_000_000)
    send(-1, range(20), 10)
    if acks:
        assert outcomes() == [(0, 0)] * 20
    assert outcomes() == [(0, 1)] * 20
    assert len(sizes) == 3
    assert max(sizes) <= 17 * MIB
