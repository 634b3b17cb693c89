"""Change events on Iceberg, and the example in docs/guides/debezium.md."""

import json
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
import yaml

from tests.support.debezium import UNCHANGED, Declared, SourceTable
from tests.support.lake import DEBEZIUM, change, record
from tests.support.manifests import ROOT


async def test_the_worked_example_in_the_manual(iceberg):
    page = (ROOT / "docs/guides/debezium.md").read_text()
    example = page.split("## Example")[1].split("\n## ")[0]
    stream, policy = yaml.safe_load_all(re.search(r"```yaml\n(.*?)```", example, re.S)[1])
    topic = stream["spec"]["topicName"]
    fields = {k: v for k, v in policy["spec"].items() if k not in ("clusterRef", "streamRef")}
    await iceberg.declare(topic, schema="REGISTRY", **fields)
    events = [
        line.split(None, 1)
        for line in re.search(r"```text\n(.*?)```", example, re.S)[1].splitlines()
    ]
    await iceberg.deliver(
        *(record(json.loads(value), json.loads(key)) for key, value in events), topic=topic
    )

    header, _, *lines = (
        [cell.strip() for cell in line.strip("|").split("|")]
        for line in example.splitlines()
        if line.startswith("|")
    )
    rows = iceberg.harness.read(*fields["tableIdentifier"].values())
    assert sorted([str(row[name]) for name in header] for row in rows) == lines
    assert len(lines) == 2


async def test_connects_wrapper_gives_decimals_and_times(iceberg):
    def struct(fields, **more):
        return {"type": "struct", "fields": fields, "optional": True, **more}

    id_ = {"type": "int32", "field": "id", "optional": False}
    columns = [
        id_,
        {
            "type": "bytes",
            "field": "price",
            "name": "org.apache.kafka.connect.data.Decimal",
            "parameters": {"scale": "2", "connect.decimal.precision": "10"},
        },
        {"type": "int32", "field": "born", "name": "io.debezium.time.Date"},
        {"type": "string", "field": "seen", "name": "io.debezium.time.ZonedTimestamp"},
    ]
    images = [struct(columns, field=name) for name in ("before", "after")]
    schema = struct([*images, {"type": "string", "field": "op"}])

    def event(op, number, **payload):
        key = {"schema": struct([id_]), "payload": {"id": number}}
        return record(op and {"schema": schema, "payload": {"op": op, **payload}}, key)

    row = {"price": "BNI=", "born": 1, "seen": "2026-01-01T01:00:00.5+01:00"}
    await iceberg.declare(schema="REGISTRY", **DEBEZIUM)
    await iceberg.deliver(*(event("r", n, after={"id": n, **row}) for n in (1, 2, 3)))
    await iceberg.deliver(event("d", 2, before={"id": 2, **row}), event(None, 2), event(None, 3))
    assert await iceberg.column("id", "price", "born", "seen") == [
        (1, Decimal("12.34"), date(1970, 1, 2), datetime(2026, 1, 1, 0, 0, 0, 500_000, UTC))
    ]
    assert (await iceberg.status()).state == "RUNNING"


async def test_avro_events_with_avro_keys(iceberg):
    await iceberg.declare(schema="REGISTRY", **DEBEZIUM)
    fields = [{"name": "id", "type": "int"}, {"name": "v", "type": "string"}]
    row = {"type": "record", "name": "Value", "fields": fields}
    value = await iceberg.avro(
        ("before", ["null", row]), ("after", ["null", "Value"]), ("op", "string")
    )
    key = await iceberg.avro(("id", "int"), name="Key", part="key")
    await iceberg.deliver(
        *(record(value(op="c", after={"id": n, "v": "a"}), key(id=n)) for n in (1, 2)),
        record(value(op="u", after={"id": 1, "v": "b"}), key(id=1)),
        record(value(op="d"), key(id=2)),
    )
    assert await iceberg.by_id() == {1: "b"}


async def test_the_placeholder_never_reaches_the_table(iceberg):
    await iceberg.declare(**DEBEZIUM)
    real = {"text": "t", "texts": ["a"], "numbers": [1]}
    missing = {"text": UNCHANGED, "texts": [UNCHANGED], "numbers": list(UNCHANGED.encode())}
    await iceberg.deliver(
        change("c", after={"id": 1, **real}), change("u", after={"id": 2, **missing})
    )
    await iceberg.deliver(*[change("u", after={"id": 1, "new": 1, **missing})] * 2)
    assert await iceberg.column("id", *real) == [(2, None, None, None), (1, *real.values())]


async def test_a_declared_key_follows_an_update_of_its_value(iceberg):
    await iceberg.declare(primaryKey=["v"], **DEBEZIUM)
    old, new, other = {"id": 1, "v": "old"}, {"id": 1, "v": "new"}, {"id": 2, "v": "other"}
    await iceberg.deliver(change("c", after=old), change("c", after=other))
    await iceberg.deliver(change("u", old, new), change("d", other), record(None, {"id": 2}))
    assert (await iceberg.by_id(), (await iceberg.status()).state) == ({1: "new"}, "RUNNING")


async def test_deletes_before_any_row_and_a_key_without_fields(iceberg):
    await iceberg.declare(framework={"writeMode": "CDC", "errorHandling": {"mode": "LOG"}})
    await iceberg.deliver(record({"op": "c", "after": {"id": 7, "v": "no fields"}}, b"text"))
    await iceberg.deliver(change("d", before={"id": 1}), record(None, {"id": 1}))
    assert await iceberg.rows() is None
    await iceberg.deliver(change("c", after={"id": 1, "v": "a"}), change("u", key={"id": 1}))
    assert await iceberg.by_id() == {1: "a"}
    assert await iceberg.letters("failure_reason") == [
        "the record's key has no fields; set primaryKey",
        "the change event has no row in 'after'",
    ]


async def test_flat_rows_carry_their_operation(iceberg):
    cdc = {"format": "FLAT", "operationField": "action"}
    framework = {"writeMode": "CDC", "cdc": cdc, "errorHandling": {"mode": "LOG"}}
    await iceberg.declare(schema="REGISTRY", primaryKey=["id"], framework=framework)
    await iceberg.deliver(*({"id": n, "v": "a", "action": "INSERT"} for n in (1, 2, 3)))
    await iceberg.deliver(
        {"id": 1, "v": "b", "action": " u"},
        {"id": 2, "action": "D"},
        {"id": 3, "v": "?", "action": "destroy"},
        {"id": 3, "v": "?"},
    )
    assert await iceberg.by_id() == {1: "b", 3: "a"}
    unknown, missing = await iceberg.letters("failure_reason")
    assert ("'destroy'" in unknown, "operationField" in missing) == (True, True)


async def test_an_unchanged_value_moves_with_its_row_and_dies_with_it(iceberg):
    def row(email, v):
        return {"id": 1, "email": email, "v": v}

    await iceberg.declare(**DEBEZIUM, primaryKey=["email"])
    await iceberg.deliver(change("c", after=row("a", "long")), change("c", after=row("x", "gone")))
    await iceberg.deliver(
        change("u", before=row("a", None), after=row("b", UNCHANGED)),
        change("d", before=row("x", None)),
        change("c", after=row("x", UNCHANGED)),
    )
    assert await iceberg.column("email", "v") == [("b", "long"), ("x", None)]


async def test_a_message_event_changes_no_row(iceberg):
    await iceberg.declare(**DEBEZIUM)
    message = {"op": "m", "source": {"table": ""}, "message": {"prefix": "p", "content": "eA=="}}
    await iceberg.deliver(change("c", after={"id": 1, "v": "a"}))
    await iceberg.deliver(record(message, {"prefix": "p"}))
    assert (await iceberg.by_id(), (await iceberg.status()).state) == ({1: "a"}, "RUNNING")


async def test_a_router_tells_the_rows_of_its_tables_apart(lake):
    def event(op, shard, v=None, id_=1, headers=()):
        row, source = {"id": id_, "v": v}, {"db": "shop", "table": shard}
        value = {"op": op, "before" if op == "d" else "after": row, "source": source}
        key = {"id": id_, "__dbz__physicalTableIdentifier": shard}
        return record(value, key, headers=headers)

    await lake.declare(**DEBEZIUM)
    await lake.deliver(*(event("c", shard, shard) for shard in "abc"))
    await lake.deliver(
        event("u", "a", UNCHANGED),
        event("d", "b"),
        event("d", "c", headers=[("__debezium.newkey", b'{"id":2}')]),
    )
    await lake.deliver(event("c", "c", UNCHANGED, 2, [("__debezium.oldkey", b'{"id":1}')]))
    expected = [("a", 1, "a"), ("c", 2, "c")]
    assert await lake.column("__dbz__physicalTableIdentifier", "id", "v") == expected

    await lake.deliver({"op": "t", "source": {"db": "shop", "table": "a"}})
    assert "the topic has the rows of several" in (await lake.status()).message
    assert len(await lake.rows()) == 2


@pytest.mark.parametrize("rescue", [True, False])
@pytest.mark.parametrize(
    ("declared", "hint", "value", "placeholder", "stored"),
    [
        ({"type": "string"}, "long", "12", UNCHANGED, 12),
        ({"type": "string"}, "map<string,long>", None, UNCHANGED, None),
        (
            {"type": "array", "items": {"type": "int32"}},
            "json",
            [1],
            list(UNCHANGED.encode()),
            "[1]",
        ),
        ({"type": "array", "items": {"type": "string"}}, "list<long>", ["1"], [UNCHANGED], [1]),
    ],
)
async def test_a_placeholder_is_no_value_of_a_hinted_column(
    iceberg, declared, hint, value, placeholder, stored, rescue
):
    source = Declared(id={"type": "int32"}, v=declared)
    columns = [{"name": "v", "type": hint}]
    await iceberg.declare(columns=columns, evolution={"rescue": rescue}, **DEBEZIUM)
    await iceberg.deliver(source.event("c", after={"id": 1, "v": value}))
    await iceberg.deliver(source.event("u", after={"id": 1, "v": placeholder}))
    (row,) = await iceberg.rows()
    assert (row["__offset"], row["v"], row.get("__rescued")) == (1, stored, None)


@pytest.mark.parametrize("hint", [None, "json", "list<date>"])
async def test_a_placeholder_is_no_value_of_plain_json(iceberg, hint):
    await iceberg.declare(columns=hint and [{"name": "v", "type": hint}], **DEBEZIUM)
    real = {"id": 1, "v": ["2026-01-31"], "pairs": {"a": "b"}}
    await iceberg.deliver(change("c", after=real))
    (first,) = await iceberg.column("v", "pairs", "__rescued")
    missing = {"id": 1, "v": [UNCHANGED], "pairs": {UNCHANGED: UNCHANGED}}
    await iceberg.deliver(change("u", after=missing))
    assert await iceberg.column("v", "pairs", "__rescued", "__offset") == [(*first, 1)]


async def test_rescued_values_stay_with_an_unchanged_column_and_move_with_their_row(lake):
    source = SourceTable()
    hints = [{"name": "notes", "type": "long"}, {"name": "tenant", "type": "int"}]
    await lake.declare(partitions=2, columns=hints, **DEBEZIUM)

    async def rescued():
        texts = await lake.by_id("__rescued")
        return {id_: text and json.loads(text) for id_, text in texts.items()}

    await lake.deliver(*source.insert(1, "x", "long"), *source.update(1, tenant="y"))
    assert await rescued() == {1: {"notes": "long", "tenant": "y"}}
    await lake.deliver(*source.update(1, tenant=7))
    assert await rescued() == {1: {"notes": "long"}}
    await lake.deliver(*source.update(1, id=2))
    assert await rescued() == {2: {"notes": "long"}}
    for event in source.update(2, id=3):
        await lake.deliver(event)
    assert await rescued() == {3: {"notes": "long"}}

    # The insert overtakes the old key's last update, in which only the rescued value differs.
    update, (*deletion, insert) = source.update(3, notes="longer"), source.update(3, id=4)
    await lake.deliver(insert, partition=1)
    await lake.deliver(*update, *deletion)
    assert await rescued() == {4: {"notes": "longer"}}
    await lake.deliver(*source.update(4, notes=5), *source.update(4, tenant=8), partition=1)
    assert (await rescued(), await lake.by_id("notes")) == ({4: None}, {4: 5})
