"""Inputs that are easy to get wrong, from the log to an Iceberg table."""

import json
from datetime import UTC, datetime
from unittest import mock

from lakestream.schemas.errors import RegistryUnavailable
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.prepare import prepare
from lakestream.tables.sinks.iceberg import sql as pointers
from tests.support.lake import T0, UPSERT, record


async def test_a_column_waits_for_a_type_and_the_row_is_kept(iceberg):
    await iceberg.declare()
    await iceberg.deliver(b"null", {}, {"a": None, "b": [], "c": {}, "d": [None]})
    assert await iceberg.column("__offset") == [0, 1, 2]
    await iceberg.deliver({"a": 1, "b": ["x"], "c": {"k": True}, "d": [1.5, None]})
    assert await iceberg.column("a", "b", "c", "d") == [
        *[(None,) * 4] * 3,
        (1, ["x"], {"k": True}, [1.5, None]),
    ]


async def test_names_that_clash_lose_and_swap_nothing(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"ID": 1, "id": 2, "__offset": "mine"})
    await iceberg.deliver({"id": 4, "Id": 5, "ID": 3})
    assert await iceberg.column("ID", "id__2", "Id__3", "__offset__2", "__offset") == [
        (1, 2, None, "mine", 0),
        (3, 4, 5, None, 1),
    ]


async def test_a_fraction_retypes_and_a_value_that_would_be_rounded_is_rescued(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"whole": 1, "real": 0.5})
    await iceberg.deliver({"whole": 1.5}, {"real": 2**53 + 1}, {"whole": 2**63}, {"real": 3})
    assert await iceberg.column("whole", "real", "__rescued") == [
        (1.0, 0.5, None),
        (1.5, None, None),
        (None, 2.0**53, '{"real":9007199254740993}'),
        (2.0**63, None, None),
        (None, 3.0, None),
    ]
    assert await iceberg.letters("__offset") == []


async def test_without_rescue_and_retyping_a_value_that_would_be_rounded_is_a_dead_letter(iceberg):
    await iceberg.declare(evolution={"rescue": False, "widenType": False})
    await iceberg.deliver({"whole": 1, "real": 0.5})
    await iceberg.deliver({"whole": 1.5}, {"real": 2**53 + 1}, {"whole": 2**63}, {"real": 3})
    assert await iceberg.column("whole", "real") == [(1, 0.5), (None, 3.0)]
    assert await iceberg.letters("__offset") == [1, 2, 3]


async def test_protobuf_maps_oneofs_and_timestamps(iceberg):
    await iceberg.declare(schema="REGISTRY")
    frame = await iceberg.register(
        "PROTOBUF",
        """syntax = "proto3"; import "google/protobuf/timestamp.proto";
        message M {
          map<string, int32> counts = 1;
          oneof pay { string card = 2; int64 cash = 3; }
          google.protobuf.Timestamp at = 4;
        }""",
    )
    counts, card, at = b"\x0a\x05\x0a\x01k\x10\x07", b"\x12\x01v", b"\x22\x02\x08\x3c"
    await iceberg.deliver(frame + b"\x00" + counts + card + at, frame + b"\x00" + b"\x18\x00")
    assert await iceberg.column("counts", "card", "cash", "at") == [
        ({"k": 7}, "v", None, datetime(1970, 1, 1, 0, 1, tzinfo=UTC)),
        ({}, None, 0, None),
    ]


async def test_a_registry_outage_is_retried_and_makes_no_dead_letter(iceberg):
    await iceberg.declare(schema="REGISTRY")
    write = await iceberg.avro(("n", "int"))
    with mock.patch.object(iceberg.registry, "by_ids", side_effect=RegistryUnavailable("rubbish")):
        await iceberg.deliver(write(n=1))
    status = await iceberg.status()
    assert (status.state, status.message.split(";")[0]) == ("DEGRADED", "rubbish")
    await iceberg.deliver()
    assert (await iceberg.column("n"), await iceberg.rows("orders_dlt")) == ([1], None)


async def test_one_bad_record_among_100_000(iceberg):
    await iceberg.declare()
    values = [b'{"n":%d}' % n for n in range(100_000)]
    values[54_321] = b'{"n":1}{"n":2}'
    await iceberg.deliver(*values)
    rows = await iceberg.column("__offset", "n")
    assert rows == [(n, n) for n in range(100_000) if n != 54_321]
    assert await iceberg.letters("__offset") == [54_321]


async def test_json_as_programs_write_it(iceberg):
    await iceberg.declare()
    value = {"day": "2026-01-01", "name": 'é"/😀', "n": 1}
    pretty = json.dumps(value, indent=2, ensure_ascii=False).encode()
    spellings = [
        value,
        b"\xef\xbb\xbf" + pretty,
        pretty.replace(b"\n", b"\r\n") + b"\r\n",
        json.dumps(dict(reversed(value.items()))).replace("/", "\\/").encode(),
    ]
    await iceberg.deliver(*spellings)
    assert await iceberg.column(*value) == [tuple(value.values())] * 4


async def test_a_key_in_several_partitions_goes_by_offset_then_time_then_partition(iceberg):
    await iceberg.declare(
        partitions=2,
        primaryKey=["id"],
        framework={"writeMode": "UPSERT", "commit": {"batchSize": 2}},
    )
    writes = {
        0: [("time", 9), ("tie", 20), ("offset", 31), ("offset", 30)],
        1: [("time", 1), ("time", 2), ("time", 3), ("tie", 20)],
    }
    for partition, pairs in writes.items():
        records = [record({"id": id_, "v": f"{partition}@{at}"}, at=T0 + at) for id_, at in pairs]
        await iceberg.produce(*records, partition=partition)
    await iceberg.deliver()
    assert await iceberg.by_id() == {"time": "0@9", "tie": "1@20", "offset": "0@30"}


async def test_a_tombstone_that_names_no_row_is_a_bad_record(iceberg):
    await iceberg.declare(**UPSERT)
    await iceberg.deliver({"id": 1, "v": "a"}, record(None, b"customer-1"))
    status = await iceberg.status()
    assert status.state == "SUSPENDED"
    assert "offset 1: the record deletes a row, but its key does not give 'id'" in status.message
    assert await iceberg.by_id() == {1: "a"}


async def test_slices_of_a_block_agree_on_names_and_a_block_that_grows_wide_is_cut(
    iceberg, monkeypatch
):
    monkeypatch.setattr(prepare, "SLICE", 2)
    monkeypatch.setattr(prepare, "_MAX_CELLS", 60)
    await iceberg.declare()
    wide = {f"f{n}": n for n in range(10)}
    with mock.patch.object(
        ClaimedTable, "commit", autospec=True, side_effect=ClaimedTable.commit
    ) as commit:
        await iceberg.deliver({"ID": 1}, None, {"id": 2.5}, {"ID": "bad"}, wide, {"id": 3})
    assert [len(call.args[1]) for call in commit.call_args_list] == [4, 2]
    assert await iceberg.column("__offset", "ID", "id__2", "f9") == [
        (0, 1, None, None),
        (1, None, None, None),
        (2, None, 2.5, None),
        (3, None, None, None),
        (4, None, None, 9),
        (5, None, 3.0, None),
    ]
    assert await iceberg.rescued() == [None, None, None, {"ID": "bad"}, None, None]


async def test_a_tombstone_names_a_text_key_that_looks_like_json(iceberg):
    await iceberg.declare(**UPSERT)
    ids = ["123", "007", "1.50", "true", "null", "[1]", "a b"]
    await iceberg.deliver(*({"id": id_, "v": "x"} for id_ in [*ids, "kept"]))
    await iceberg.deliver(*(record(None, id_.encode()) for id_ in ids))
    assert await iceberg.column("id") == ["kept"]


async def test_a_vended_signature_stays_out_of_the_status(iceberg):
    await iceberg.declare(framework={"commit": {"maxRetries": 0}})
    error = OSError("GetProperties for 'https://a/b?sv=1&sig=se%2Bcret&sp=r' failed")
    with mock.patch.object(pointers, "create", side_effect=error):
        await iceberg.deliver({"id": 1})
    message = (await iceberg.status()).message
    assert ("sig=***&sp=r" in message, "cret" in message) == (True, False)
