"""As in Kafka, a Fetch from before zstd is refused on a topic whose compression.type is zstd."""

import pytest

from lakestream.kafka.wire.errors import Code
from tests.support.brokers import unique
from tests.support.wire import fetch_fields


@pytest.mark.parametrize(
    ("codec", "version", "code"),
    [("zstd", 9, Code.UNSUPPORTED_COMPRESSION_TYPE), ("zstd", 10, 0), ("producer", 9, 0)],
)
def test_only_an_old_fetch_of_a_zstd_topic_is_refused(a, codec, version, code):
    a.create_topic(topic := unique(), 2, {"compression.type": codec})
    reply = a.call("Fetch", version, **fetch_fields(topic, {0: 0, 1: 0}))
    assert [partition.error_code for partition in reply.responses[0].partitions] == [code] * 2
