"""What every sink does, seen through a reader that shares no code with it."""

from datetime import UTC, date, datetime
from decimal import Decimal

from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.roles.compactor import preview_table
from tests.support.lake import DEBEZIUM, T0, UPSERT, change, record

UNCHANGED = "__debezium_unavailable_value"
AT_ONCE = {"commit": {"maxRetries": 0}}


async def test_append_keeps_every_record_with_its_metadata(lake):
    await lake.declare(partitions=2)
    headers = [("trace", b"\x00\xff"), ("trace", None)]
    await lake.produce(record({"id": 1, "v": "é"}, b"\xfe", T0 + 7, headers), partition=1)
    await lake.deliver({"id": 2, "v": "b"}, None)
    await lake.deliver({"id": 2, "v": "b"})

    assert await lake.column("__partition", "__offset", "id", "v") == [
        (0, 0, 2, "b"),
        (0, 1, None, None),
        (0, 2, 2, "b"),
        (1, 0, 1, "é"),
    ]
    (row,) = [row for row in await lake.rows() if row["id"] == 1]
    assert row == {
        "id": 1,
        "v": "é",
        "__partition": 1,
        "__offset": 0,
        "__timestamp": datetime(2026, 1, 1, 0, 0, 0, 7000, UTC),
        "__key": b"\xfe",
        "__headers": [{"name": "trace", "value": b"\x00\xff"}, {"name": "trace", "value": None}],
        "__rescued": None,
    }
    status = await lake.status()
    assert (status.state, status.lag_seconds, status.message) == ("RUNNING", 0, "")
    assert status.table == f"lake.{lake.namespace}.orders"
    assert (await lake.bounds()).materialized == 3
    assert (await lake.catalog_status()).reachable


async def test_append_keeps_every_row_even_with_a_primary_key(lake):
    await lake.declare(primaryKey=["id"])
    await lake.deliver({"id": 1, "v": "a"}, {"id": 1, "v": "b"})
    await lake.deliver({"id": 1, "v": "c"})
    assert await lake.column("v") == ["a", "b", "c"]


async def test_a_stream_without_a_schema_gives_its_bytes(lake):
    await lake.declare(schema="NONE")
    await lake.deliver(b"\x00\x01\xff", b"", None)
    assert await lake.column("payload") == [b"\x00\x01\xff", b"", None]


async def test_typed_values_are_stored_exactly(lake):
    await lake.declare(schema="REGISTRY")
    line = {"type": "record", "name": "Line", "fields": [{"name": "n", "type": "int"}]}
    write = await lake.avro(
        ("price", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 3}),
        ("paid", ["null", {"type": "long", "logicalType": "timestamp-micros"}]),
        ("day", {"type": "int", "logicalType": "date"}),
        ("lines", {"type": "array", "items": line}),
        ("tags", {"type": "map", "values": "long"}),
    )
    paid = datetime(2026, 3, 4, 5, 6, 7, 890123, UTC)
    rows = [
        (Decimal("0.001"), paid, date(2026, 3, 4), [{"n": 1}, {"n": 2}], {"a": 2**63 - 1}),
        (Decimal("1E+2"), None, date(1969, 12, 31), [], {}),
    ]
    names = ("price", "paid", "day", "lines", "tags")
    await lake.deliver(*(write(**dict(zip(names, row, strict=True))) for row in rows))
    assert await lake.column(*names) == rows


async def test_upsert_keeps_the_last_row_of_each_key_and_tombstones_delete(lake):
    await lake.declare(**UPSERT)
    await lake.deliver(*({"id": id_, "v": v} for id_, v in zip([1, 2, 3, 1], "abcd", strict=True)))
    assert await lake.by_id() == {1: "d", 2: "b", 3: "c"}

    await lake.deliver(
        {"id": 2, "v": "e"},
        record(None, {"id": 3}),
        record(None, b"1"),
        {"id": 1, "v": "back"},
        {"id": 4, "v": "brief"},
        record(None, b"4"),
        record(None, b"99"),
    )
    assert await lake.by_id() == {1: "back", 2: "e"}
    await lake.deliver(record(None, b"2"))
    assert await lake.by_id() == {1: "back"}
    await lake.deliver({"id": 2, "v": "again"})
    assert await lake.by_id() == {1: "back", 2: "again"}


async def test_upsert_by_record_key(lake):
    await lake.declare(primaryKey=["__key"], framework={"writeMode": "UPSERT"})
    await lake.deliver(record({"v": 1}, b"\xff"), record({"v": 2}, b""), record({"v": 3}, b"c"))
    await lake.deliver(record({"v": 4}, b"\xff"), record(None, b"c"))
    assert await lake.column("__key", "v") == [(b"", 2), (b"\xff", 4)]


async def test_cdc_applies_debezium_events(lake):
    await lake.declare(**DEBEZIUM)
    await lake.deliver(
        change("r", after={"id": 1, "v": "a", "bio": "long"}),
        change("c", after={"id": 2, "v": "b", "bio": "short"}),
        change("c", after={"id": 3, "v": "c", "bio": None}),
    )
    await lake.deliver(
        change("u", after={"id": 1, "v": "a2", "bio": UNCHANGED}),
        change("u", after={"id": 3, "v": "c2", "bio": "new"}),
        change("u", after={"id": 3, "v": "c3", "bio": UNCHANGED}),
        change("d", before={"id": 2}),
        record(None, {"id": 2}),
    )
    assert await lake.column("id", "v", "bio") == [(1, "a2", "long"), (3, "c3", "new")]


async def test_the_table_evolves_in_mid_batch(lake):
    await lake.declare(schema="REGISTRY")
    first = await lake.avro(("id", "int"), ("gone", "string"))
    await lake.deliver(first(id=1, gone="x"))
    second = await lake.avro(("id", "long"), {"name": "note", "type": "string", "default": ""})
    await lake.deliver(first(id=2, gone="y"), second(id=2**40, note="n"), first(id=4, gone="z"))

    assert await lake.column("id", "gone", "note") == [
        (1, "x", None),
        (2, "y", None),
        (2**40, None, "n"),
        (4, "z", None),
    ]
    assert await lake.rows("orders_dlt") is None


async def test_new_json_fields_become_columns_at_any_depth(lake):
    await lake.declare(**UPSERT)
    await lake.deliver({"id": 1, "at": {"x": 1}})
    await lake.deliver({"id": 2, "at": {"x": 2, "y": "b"}, "more": 1.5})
    assert await lake.column("at", "more") == [
        ({"x": 1, "y": None}, None),
        ({"x": 2, "y": "b"}, 1.5),
    ]


async def test_a_bad_record_is_a_dead_letter_and_so_is_a_misfit_once_rescue_is_off(lake):
    await lake.declare()
    await lake.deliver({"id": 1}, record(b"{broken", b"k", headers=[("h", b"1")]), {"id": 2})
    await lake.deliver({"id": "three"})
    await lake.set_policy(evolution={"rescue": False})
    await lake.deliver({"id": "four"})

    assert await lake.column("id", "__rescued") == [(1, None), (2, None), (None, '{"id":"three"}')]
    assert await lake.letters("__offset", "payload", "__key") == [
        (1, b"{broken", b"k"),
        (4, b'{"id": "four"}', None),
    ]
    assert "id" in (await lake.letters("failure_reason"))[1]
    status = await lake.status()
    assert (status.state, status.dead_letters) == ("RUNNING", 2)
    assert (await lake.bounds()).materialized == 5


async def test_an_awkward_name_is_a_column_or_is_refused_by_name(lake):
    name = 'a`b"; DROP TABLE x'
    await lake.declare(
        primaryKey=["id"], framework={"writeMode": "UPSERT", "errorHandling": {"mode": "LOG"}}
    )
    await lake.deliver({"id": 1, name: "first"}, {"id": 2})
    await lake.deliver({"id": 1, name: "second"})

    if reasons := await lake.letters("failure_reason"):
        assert [name in reason for reason in reasons] == [True, True]
        assert await lake.column("id") == [2]
    else:
        assert await lake.by_id(name) == {1: "second", 2: None}


async def test_an_outage_degrades_and_the_table_catches_up(lake):
    await lake.declare(framework=AT_ONCE)
    await lake.deliver({"id": 1})
    with lake.harness.outage():
        await lake.deliver({"id": 2}, b"bad")
        await lake.deliver({"id": 3})
        status = await lake.status()
        assert status.state == "DEGRADED"
        assert "retention and key compaction wait" in status.message
        assert not any(secret in status.message for secret in lake.harness.secrets.values())
        assert (await lake.bounds())[2:4] == (4, 1)

    await lake.deliver()
    assert await lake.column("id") == [1, 2, 3]
    assert await lake.letters("__offset") == [2]
    status = await lake.status()
    assert (status.state, status.message) == ("RUNNING", "")


async def test_a_recreated_topic_goes_on_in_the_same_table(lake):
    await lake.declare()
    await lake.deliver({"id": 1}, {"id": 2}, b"bad")
    await lake.drop()
    await lake.declare(partitions=2, framework={"startPosition": "LATEST"})
    await lake.deliver({"id": 3}, {"id": 4}, b"bad again")

    assert sorted(await lake.column("__offset", "id")) == [(0, 1), (0, 3), (1, 2), (1, 4)]
    assert sorted(await lake.letters("payload")) == [b"bad", b"bad again"]


async def test_a_rebuild_refills_the_table_under_new_rules(lake):
    await lake.declare(schema="NONE")
    await lake.deliver({"id": 1, "v": "a"}, {"id": 1, "v": "b"}, {"id": 2, "v": "c"})
    await lake.update(schema=StreamSchema(SchemaType.JSON))
    await lake.set_policy(**UPSERT)
    await lake.deliver()
    status = await lake.status()
    assert (status.state, status.message.split(":")[0]) == ("SUSPENDED", "framework.writeMode")

    await lake.set_policy(**UPSERT, rebuildToken="1")
    await lake.deliver()
    assert await lake.by_id() == {1: "b", 2: "c"}
    assert "payload" not in (await lake.rows())[0]
    await lake.deliver({"id": 2, "v": "d"})
    assert await lake.by_id() == {1: "b", 2: "d"}

    await lake.set_policy(rebuildToken="2")
    await lake.deliver()
    assert await lake.column("v") == ["a", "b", "c", "d"]


async def test_a_rebuild_without_records_empties_both_tables(lake):
    await lake.declare()
    await lake.deliver({"id": 1}, b"bad")
    await lake.set_policy(rebuildToken="1", framework={"startPosition": "LATEST"})
    await lake.deliver()
    assert (await lake.rows(), await lake.rows("orders_dlt")) == ([], [])
    assert (await lake.status()).dead_letters == 0

    await lake.deliver({"id": "text now"})
    assert await lake.column("id") == ["text now"]


async def test_a_dropped_table_suspends_until_it_is_rebuilt(lake):
    await lake.declare()
    await lake.deliver({"id": 1})
    lake.harness.drop(lake.namespace, "orders")
    await lake.deliver({"id": 2})
    status = await lake.status()
    assert (status.state, "was dropped" in status.message) == ("SUSPENDED", True)
    assert await lake.rows() is None

    await lake.set_policy(rebuildToken="again")
    await lake.deliver()
    assert await lake.column("id") == [1, 2]


async def test_of_two_streams_the_incumbent_keeps_the_table(lake):
    shared = {"tableIdentifier": {"namespace": lake.namespace, "name": "orders"}}
    await lake.declare()
    await lake.deliver({"id": 1})
    await lake.declare("rival", **shared, adoptExisting=True, rebuildToken="mine")
    await lake.deliver({"id": 100}, topic="rival")
    status = await lake.status("rival")
    assert status.state == "SUSPENDED"
    assert f"belongs to the stream {lake.namespace}/orders" in status.message
    assert await lake.column("id") == [1]

    await lake.drop()
    await lake.deliver()
    assert sorted(await lake.column("id")) == [1, 100]


async def test_the_preview_shows_the_newest_rows(lake):
    await lake.declare(**UPSERT)
    assert await preview_table(lake.engine, lake.stream(), secrets=lake.secrets) is None
    await lake.deliver(*({"id": n, "v": "old"} for n in range(5)))
    await lake.deliver({"id": 0, "v": "new"}, record(None, b"4"))
    newest = await preview_table(lake.engine, lake.stream(), 3, lake.secrets)
    assert newest.select(["id", "v"]).to_pydict() == {"id": [0, 3, 2], "v": ["new", "old", "old"]}


async def test_a_dotted_name_beside_the_same_nested_one_is_rescued(lake):
    await lake.declare()
    await lake.deliver({"a": {"b": 1}}, {"a.b": 2})
    absent = {"b": None} if lake.harness.type == "CLICKHOUSE" else None  # It has no null tuple.
    assert await lake.column("a") == [{"b": 1}, absent]
    assert await lake.rescued() == [None, {'["a.b"]': 2}]


async def test_a_partition_value_comes_back_as_it_was_or_is_rescued(lake):
    await lake.declare(table={"partitionBy": [{"column": "v", "transform": "IDENTITY"}]})
    values = ["a/b=c %", "", None]
    await lake.deliver(*({"v": value} for value in values))
    empty = (None, '{"v":""}') if lake.harness.type.startswith("DELTA") else ("", None)
    assert await lake.column("v", "__rescued") == [(values[0], None), empty, (None, None)]
