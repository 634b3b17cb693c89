"""The generated encoders and decoders, against kio and against malformed bytes."""

import dataclasses
import random
import struct
import tracemalloc

import pytest
from kio.index import load_request_schema, load_response_schema
from kio.schema.errors import ErrorCode
from kio.serial import entity_reader

from lakestream.kafka.handlers import apis
from lakestream.kafka.wire import codec, definitions
from lakestream.kafka.wire.codec import Malformed
from lakestream.kafka.wire.errors import Code
from tests.support.messages import VERSIONS, as_dict, kio_bytes, kio_schema, sample
from tests.support.wire import produce_fields


def encoded(name, version, message):
    return b"".join(codec.encode(name, version, message))


def decoded(name, version, data):
    return codec.decode(name, version, memoryview(data), 0)[0]


def leaves(value):
    """The strings, bytes and flags of a kio message or of a dict, in order."""
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if "tag" not in field.metadata]
        return leaves([getattr(value, field.name) for field in fields])
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)]
    is_uuid = isinstance(value, bytes) and len(value) == 16
    return [value] if isinstance(value, str | bytes | bool) and not is_uuid else []


@pytest.mark.parametrize("api", apis.APIS, ids=lambda api: api.name)
@pytest.mark.parametrize("side", ["Request", "Response"])
def test_every_version_agrees_with_a_second_codec(api, side):
    load = load_request_schema if side == "Request" else load_response_schema
    name = api.name + side
    for version in range(api.min_version, api.max_version + 1):
        message = sample(random.Random(f"{name}{version}"), name, version)
        data = encoded(name, version, message)
        assert as_dict(decoded(name, version, data), like=message) == message
        if theirs := kio_schema(load, api, version):
            body = data[1:] if theirs.__header_schema__.__flexible__ else data
            entity, size = entity_reader(theirs)(body, 0)
            assert size == len(body)
            assert kio_bytes(entity) == body
            assert leaves(entity) == leaves(message)


def test_the_second_codec_lacks_only_versions_that_kafka_has_retired():
    lacking = [(a.name, v) for a, v in VERSIONS if not kio_schema(load_request_schema, a, v)]
    assert lacking == [("Produce", 0), ("Produce", 1), ("Produce", 2)]


def test_error_codes_have_their_numbers():
    assert {code.name: code.value for code in Code} == {
        code.name: ErrorCode[code.name.lower()].value for code in Code
    }


@pytest.mark.parametrize("api", apis.APIS, ids=lambda api: api.name)
def test_every_truncation_is_refused(api):
    name = f"{api.name}Request"
    for version in {api.min_version, api.max_version}:
        data = encoded(name, version, sample(random.Random(name), name, version))
        for size in range(len(data)):
            with pytest.raises(Malformed):
                decoded(name, version, data[:size])


@pytest.mark.parametrize(
    ("version", "data"),
    [
        (1, struct.pack(">i", 2**31 - 1)),
        (9, b"\x00\xff\xff\xff\xff\x0f"),
        (9, b"\x00" + b"\xff" * 20),
        (9, b"\xff\xff\xff\xff\x0f"),
        (0, struct.pack(">i", -1)),
        (1, struct.pack(">ih", 1, -1)),
        (1, struct.pack(">ih", 1, 2) + b"\xc3\x28"),
    ],
)
def test_absurd_counts_nulls_and_text_are_refused_without_allocating(version, data):
    with pytest.raises(Malformed):
        decoded("MetadataRequest", version, b"")
    tracemalloc.start()
    try:
        with pytest.raises(Malformed):
            decoded("MetadataRequest", version, data)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_nested_arrays_share_one_allowance():
    def request(partitions):
        topics = [{"name": "t", "partition_indexes": range(partitions)}] * 2
        return encoded("DescribeProducersRequest", 0, {"topics": topics})

    half = codec.MAX_ELEMENTS // 2
    _, elements = codec.decode("DescribeProducersRequest", 0, memoryview(request(half - 1)), 0)
    assert elements == codec.MAX_ELEMENTS
    with pytest.raises(Malformed, match="more than 100000 array elements"):
        decoded("DescribeProducersRequest", 0, request(half))


def test_unknown_tagged_fields_are_skipped():
    tags = b"\x02" + b"\x07\x03abc" + b"\x81\x01\x00"
    request = decoded("ApiVersionsRequest", 3, tags + b"\x02a\x02b" + tags)
    assert (request.client_software_name, request.client_software_version) == ("a", "b")


def test_records_are_not_copied():
    records = bytes(100_000)
    chunks = codec.encode("ProduceRequest", 9, produce_fields("t", records))
    assert any(chunk is records for chunk in chunks)
    frame = b"".join(chunks)
    assert decoded("ProduceRequest", 9, frame).topic_data[0].partition_data[0].records.obj is frame


def test_a_misspelt_reply_field_is_an_error():
    with pytest.raises(KeyError, match="eror_code"):
        codec.encode("HeartbeatResponse", 0, {"eror_code": 1})


def test_a_string_too_long_for_the_wire_is_cut_between_characters():
    data = encoded("SaslAuthenticateResponse", 0, {"error_message": "é" * 20_000})
    assert decoded("SaslAuthenticateResponse", 0, data).error_message == "é" * 16_383


def test_a_field_that_the_version_lacks_has_its_default():
    request = decoded(
        "MetadataRequest", 1, encoded("MetadataRequest", 1, {"topics": [{"name": "t"}]})
    )
    assert request.allow_auto_topic_creation is True
    assert request.topics[0].topic_id == definitions.NO_UUID
