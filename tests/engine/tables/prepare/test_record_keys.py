"""Record keys that name a row, on every sink."""

import pytest

from tests.support.lake import UPSERT, record


@pytest.mark.parametrize(
    ("type_", "kept", "gone", "key"),
    [("bytes", b"abc", b"\x06abc", b"\x06abc"), ("long", 1, 7, b"7")],
)
async def test_a_key_of_framed_avro_bytes_is_all_of_its_body(lake, type_, kept, gone, key):
    await lake.declare(schema="REGISTRY", **UPSERT)
    value = await lake.avro(("id", type_))
    frame = await lake.register("AVRO", '"bytes"', "orders-key")
    await lake.deliver(value(id=kept), value(id=gone))
    await lake.deliver(record(None, frame + key))
    assert (await lake.column("id"), (await lake.status()).state) == ([kept], "RUNNING")
