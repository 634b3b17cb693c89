"""Every advertised version of every API against a live broker, with kio on the client's side."""

import random

import pytest
from kafka.record.legacy_records import LegacyRecordBatchBuilder
from kio.index import load_request_schema, load_response_schema
from kio.serial import entity_reader

from lakestream.kafka.handlers import apis
from lakestream.kafka.wire import codec
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch, client_records
from tests.support.brokers import unique
from tests.support.messages import kio_bytes, kio_schema, sample
from tests.support.wire import Wire, fetch_fields, framed, produce_fields, request_frame

RECORDS = client_batch([(1000, b"k", b"v", ())])


def exchange(wire, api, version, fields):
    """Sends the request as kio writes it, and gives the response as kio reads it."""
    frame = request_frame(api.name, version, fields)[4:]
    request_type = load_request_schema(api.key, version)
    header, size = entity_reader(request_type.__header_schema__)(frame, 0)
    request, _ = entity_reader(request_type)(frame, size)
    wire.socket.sendall(framed(kio_bytes(header) + kio_bytes(request)))
    answer = wire.read_frame()
    response_type = load_response_schema(api.key, version)
    header, size = entity_reader(response_type.__header_schema__)(answer, 0)
    response, _ = entity_reader(response_type)(answer, size)
    assert kio_bytes(header) + kio_bytes(response) == answer
    return response


def versions(name):
    api = apis.BY_KEY[codec.key_of(name)]
    known = range(api.min_version, api.max_version + 1)
    return [(api, version) for version in known if kio_schema(load_request_schema, api, version)]


@pytest.mark.parametrize("name", [api.name for api in apis.APIS])
def test_every_version_gets_a_well_formed_answer(cluster, a, name):
    for api, version in versions(name):
        topic_id = a.create_topic(topic := unique())
        choices = {
            "string": [topic],
            "uuid": [topic_id],
            "records": [RECORDS],
            "acks": [-1],
            "resource_type": [2],
            "session_id": [0],
            **{index: [0] for index in ("index", "partition", "partition_index")},
        }
        fields = sample(random.Random(version), f"{name}Request", version, choices)
        with Wire(cluster.brokers[0].address) as wire:
            response = exchange(wire, api, version, fields)
        assert "unknown_server_error" not in repr(response)


def test_every_version_of_produce_is_read_by_every_version_of_fetch(a):
    topic_id = a.create_topic(topic := unique())
    for offset, (api, version) in enumerate(versions("Produce")):
        fields = produce_fields(topic, RECORDS)
        fields["topic_data"][0]["topic_id"] = topic_id
        outcome = exchange(a, api, version, fields).responses[0].partition_responses[0]
        assert (outcome.error_code, outcome.base_offset) == (Code.NONE, offset)
    count = len(versions("Produce"))
    for api, version in versions("Fetch"):
        fields = fetch_fields(topic_id if version >= 13 else topic, {0: 0})
        (got,) = exchange(a, api, version, fields).responses[0].partitions
        assert client_records(got.records) == [(n, 1000, b"k", b"v", ()) for n in range(count)]
        assert got.high_watermark == got.last_stable_offset == count
    for api, version in versions("ListOffsets"):
        asked = [{"name": topic, "partitions": [{"timestamp": -1}]}]
        assert exchange(a, api, version, {"topics": asked}).topics[0].partitions[0].offset == count
    for api, version in versions("Metadata"):
        (found,) = exchange(a, api, version, {"topics": [{"name": topic}]}).topics
        assert (found.error_code, found.name, len(found.partitions)) == (Code.NONE, topic, 1)


@pytest.mark.parametrize("version", [0, 1, 2])
def test_the_retired_produce_versions_refuse_their_record_format(a, topic, version):
    builder = LegacyRecordBatchBuilder(magic=version // 2, compression_type=0, batch_size=1000)
    builder.append(0, None, None, b"v")
    reply = a.call("Produce", version, **produce_fields(topic, bytes(builder.build())))
    outcome = reply.responses[0].partition_responses[0]
    assert (outcome.error_code, outcome.base_offset) == (Code.UNSUPPORTED_FOR_MESSAGE_FORMAT, -1)
