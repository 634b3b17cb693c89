"""Debezium events that name a row only partly, on every sink."""

import json
from datetime import UTC, date, datetime, time

import pytest

from tests.support.debezium import UNCHANGED, SourceTable
from tests.support.lake import DEBEZIUM, change, record


async def table(lake):
    assert (await lake.status()).state == "RUNNING"
    return sorted(await lake.column("id", "tenant", "notes"))


@pytest.mark.parametrize("default", [0, 5, None])
async def test_a_delete_finds_its_row_whatever_before_has_for_the_rest_of_the_key(lake, default):
    source = SourceTable(default)
    await lake.declare(primaryKey=["tenant", "id"], **DEBEZIUM)
    await lake.deliver(*(r for n in (1, 2, 3) for r in source.insert(n, 7, "long")))
    await lake.deliver(
        *source.delete(1),
        *source.insert(4, 7, "long"),
        *source.delete(4),
        *source.update(2, tenant=8),
    )
    assert await table(lake) == [(2, 8, "long"), (3, 7, "long")]


@pytest.mark.parametrize("key", [None, ["tenant", "id"], ["tenant"]])
async def test_an_unchanged_value_follows_a_change_of_the_source_key(lake, key):
    source = SourceTable()
    await lake.declare(partitions=2, primaryKey=key, **DEBEZIUM)
    await lake.deliver(*(r for n in (1, 2, 3, 4) for r in source.insert(n, n, f"long {n}")))
    # The partitions each have one half: delete or insert first, in one commit or in two.
    one, two, three, four = (source.update(n, id=n + 10) for n in (1, 2, 3, 4))
    await lake.produce(two[2], four[2], partition=1)
    await lake.produce(*one[:2], *two[:2], *three[:2])
    await lake.deliver(one[2], partition=1)
    await lake.produce(*four[:2])
    await lake.deliver(three[2], partition=1)
    assert await table(lake) == [(n + 10, n, f"long {n}") for n in (1, 2, 3, 4)]


async def test_an_insert_that_overtook_its_rows_last_update_gets_that_value(lake):
    source = SourceTable()
    await lake.declare(partitions=2, **DEBEZIUM)
    await lake.deliver(*source.insert(1, 7, "old"), *source.insert(3, 7, "doomed"))
    late = source.update(1, notes="new")
    one, three = source.update(1, id=2), source.update(3, id=4)
    await lake.deliver(one[2], three[2], *source.delete(4), partition=1)
    await lake.deliver(*late, *one[:2], *three[:2])
    assert await table(lake) == [(2, 7, "new")]


async def test_a_change_of_key_that_is_sent_again_keeps_the_value(iceberg):
    source = SourceTable()
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*source.insert(1, 7, "long"))
    moved = source.update(1, id=2)
    for records in (moved, moved, moved[:1], moved[1:], moved[2:]):
        await iceberg.deliver(*records)
        assert await table(iceberg) == [(2, 7, "long")]


def by_tenant(op, id_):
    row = {"id": id_, "tenant": 7, "notes": "long"}
    return change(op, *((row, None) if op == "d" else (None, row)), key={"tenant": 7})


async def test_a_record_key_that_rows_share_deletes_none_of_the_others(iceberg):
    """`message.key.columns: tenant`. Connect sends the last events again after a crash."""
    await iceberg.declare(primaryKey=["tenant", "id"], **DEBEZIUM)
    await iceberg.deliver(by_tenant("c", 1), by_tenant("c", 2))
    for _ in range(2):
        await iceberg.deliver(by_tenant("u", 2), by_tenant("d", 2))
    assert await table(iceberg) == [(1, 7, "long")]


async def test_a_delete_that_is_sent_again_spares_a_row_of_an_earlier_commit(lake):
    await lake.declare(primaryKey=["tenant", "id"], **DEBEZIUM)
    for op, id_ in (("c", 1), ("c", 2), ("d", 2), ("d", 2)):
        await lake.deliver(by_tenant(op, id_))
    assert await table(lake) == [(1, 7, "long")]


async def test_a_replica_identity_on_the_primary_key_leaves_the_record_key_blank(iceberg):
    await iceberg.declare(primaryKey=["tenant"], **DEBEZIUM)
    await iceberg.deliver(*(r for n in (0, 1) for r in SourceTable().insert(n, n + 7, "long")))
    await iceberg.deliver(change("d", before={"id": 0, "tenant": 8}))
    assert await table(iceberg) == [(0, 7, "long")]


async def test_flattened_events_follow_their_rows_too(iceberg):
    def row(op, id_, tenant, notes, *headers):
        value = {"id": id_, "tenant": tenant, "notes": notes, "__op": op}
        return record(value, {"id": id_}, headers=headers)

    framework = {"writeMode": "CDC", "cdc": {"format": "FLAT", "operationField": "__op"}}
    await iceberg.declare(primaryKey=["tenant", "id"], framework=framework)
    await iceberg.deliver(row("c", 1, 7, "long"), row("c", 2, 7, "long"))
    await iceberg.deliver(
        row("d", 2, 0, None), record(None, {"id": 1}, headers=[("__debezium.newkey", b'{"id":3}')])
    )
    await iceberg.deliver(row("c", 3, 7, UNCHANGED, ("__debezium.oldkey", b'{"id":1}')))
    assert await table(iceberg) == [(3, 7, "long")]


# By a key's column: its Connect type, its old and its new value, and the new one in the table.
ENCODED = {
    "micros": ("int64", "MicroTime", 3_723_000_004, 30_000_000, "00:00:30.000000"),
    "millis": ("int32", "Time", 3_723_004, 30_000_000, "08:20:00.000000"),
    "early": (
        "int64",
        "Timestamp",
        1_767_225_600_000,
        1,
        datetime.fromisoformat("1970-01-01T00:00:00.001"),
    ),
    "as_time": ("int32", "Time", 1, 60_000, time(0, 1)),
    "as_text": ("int32", None, 1, 2, "2"),
    "as_moment": ("int64", None, 1, 60, datetime(1970, 1, 1, 0, 1, tzinfo=UTC)),
}
HINTS = [
    {"name": "as_time", "type": "time", "unit": "ms"},
    {"name": "as_text", "type": "string"},
    {"name": "as_moment", "type": "timestamptz", "unit": "s"},
]


def with_schema(event):
    fields = [
        {"field": name, "type": type_, "name": logical and f"io.debezium.time.{logical}"}
        for name, (type_, logical, *_) in ENCODED.items()
    ]
    row = {"type": "struct", "fields": [*fields, {"field": "notes", "type": "string"}]}
    images = [row | {"field": name} for name in ("before", "after")]
    schema = {"type": "struct", "fields": [*images, {"field": "op", "type": "string"}]}
    return {"schema": schema, "payload": event}


@pytest.mark.parametrize("order", [1, -1], ids=["delete first", "insert first"])
@pytest.mark.parametrize("declared", [True, False])
async def test_a_key_in_a_header_is_converted_as_the_row_s_own_is(iceberg, declared, order):
    names = [name for name in ENCODED if declared or name.startswith("as_")]
    old, new, stored = ({name: ENCODED[name][n] for name in names} for n in (2, 3, 4))

    def event(op, key, notes, **others):
        value = {"op": op, "before" if op == "d" else "after": key | {"notes": notes}}
        headers = [(f"__debezium.{name}", json.dumps(k).encode()) for name, k in others.items()]
        return record(with_schema(value) if declared else value, key, headers=headers)

    await iceberg.declare(columns=HINTS, **DEBEZIUM)
    await iceberg.deliver(event("c", old, "long"))
    for half in [event("d", old, None, newkey=new), event("c", new, UNCHANGED, oldkey=old)][
        ::order
    ]:
        await iceberg.deliver(half)
    assert await iceberg.column(*names, "notes") == [(*stored.values(), "long")]


@pytest.mark.parametrize("header", [b"", b"[1]", b'{"id":"x"}', b'{"id":null}', b"\xff"])
async def test_a_header_that_cannot_be_read_stops_nothing(iceberg, header):
    await iceberg.declare(**DEBEZIUM)
    old, new = {"id": 1, "tenant": 7, "notes": "a"}, {"id": 2, "tenant": 7, "notes": "b"}
    await iceberg.deliver(
        change("c", after=old),
        record({"op": "d", "before": old}, {"id": 1}, headers=[("__debezium.newkey", header)]),
        record({"op": "c", "after": new}, {"id": 2}, headers=[("__debezium.oldkey", header)]),
    )
    assert await table(iceberg) == [(2, 7, "b")]


async def test_the_placeholder_of_an_array_of_dates_keeps_them(lake):
    await lake.declare(schema="REGISTRY", **DEBEZIUM)
    days = {"type": "array", "items": {"type": "int", "logicalType": "date"}}
    fields = [{"name": "id", "type": "int"}, {"name": "days", "type": days}]
    row = {"type": "record", "name": "Value", "fields": fields}
    event = await lake.avro(("after", row), ("op", "string"))
    for op, values in (("c", [1]), ("u", list(UNCHANGED.encode()))):
        await lake.deliver(record(event(op=op, after={"id": 1, "days": values}), {"id": 1}))
    assert await lake.column("days") == [[date(1970, 1, 2)]]
