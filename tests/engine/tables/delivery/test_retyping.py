"""A column changes its type with its field, from the table's own rows, on every sink."""

import json
from datetime import UTC, date, datetime
from decimal import Decimal
from unittest import mock

import pyarrow as pa
import pytest

from lakestream.api.status import MaterializationState as State
from lakestream.tables.delivery import rewrite
from lakestream.tables.sink import CommitConflict
from lakestream.tables.toolkit.retyping import MAX_RETYPES
from tests.support.lake import T0, UPSERT, record

LARGE = 2**53 + 1
NEW_YEAR = datetime(2026, 1, 1, tzinfo=UTC)


def hint(name, type_, unit=None):
    return {"columns": [{"name": name, "type": type_, "unit": unit}]}


def connect(value, type_, name=None, **parameters):
    """Kafka Connect's JSON for `{"v": value}`."""
    field = {"field": "v", "type": type_, "optional": True, "name": name, "parameters": parameters}
    return {"schema": {"type": "struct", "fields": [field]}, "payload": {"v": value}}


async def evolved(lake, old, new, values):
    """Delivers a value of each type, and then one of the old type again."""
    first = await lake.avro(old)
    await lake.deliver(first(v=values[0]))
    with mock.patch.object(lake.registry, "conflicts", return_value=[]):  # Compatibility NONE.
        second = await lake.avro(new)
    await lake.deliver(second(v=values[1], w=values[1]))
    await lake.deliver(first(v=values[0]))


async def test_integers_and_then_fractions_are_one_column(lake):
    await lake.declare()
    await lake.deliver({"price": 10, "in": [{"n": 1}]}, {"price": "n/a"}, {"price": 3})
    await lake.engine.logs.trim(lake.stream().log_ids[0], 3)  # So only the table has them.
    await lake.deliver({"price": 10.5, "in": [{"n": 0.5}]})
    assert await lake.column("price") == [10, None, 3, 10.5]
    assert (await lake.column("in"))[::3] == [[{"n": 1}], [{"n": 0.5}]]
    assert await lake.rescued() == [None, {"price": "n/a"}, None, None]
    assert await lake.rows("orders_dlt") is None


@pytest.mark.parametrize("in_one_commit", [True, False])
async def test_an_integer_that_a_double_would_round_stays_exact(iceberg, in_one_commit):
    await iceberg.declare()
    await iceberg.deliver({"n": 1})
    await (iceberg.produce if in_one_commit else iceberg.deliver)({"n": LARGE})
    await iceberg.deliver({"n": 0.1})
    assert await iceberg.column("n") == [1, LARGE, Decimal("0.1")]
    assert await iceberg.rescued() == [None] * 3


async def test_a_key_is_retyped_and_still_names_its_row(lake):
    await lake.declare(**UPSERT)
    await lake.deliver({"id": 1, "v": "a"}, {"id": 2, "v": "b"}, {"id": 3, "v": "c"})
    await lake.deliver({"id": 2, "v": "B"})
    await lake.deliver({"id": 1.5, "v": "half"}, {"id": 1, "v": "A"}, record(None, {"id": 3}))
    assert await lake.by_id() == {1: "A", Decimal("1.5"): "half", 2: "B"}


async def test_an_object_whose_keys_are_data_becomes_a_map(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"scores": {"ann": 1, "bo": 2}}, {"scores": {"bo": "none"}})
    await iceberg.deliver(*({"scores": {f"user{n}": n}} for n in range(1000)))
    await iceberg.deliver({"later": True})
    scores = await iceberg.column("scores")
    assert (scores[0], scores[1001]) == ({"ann": 1, "bo": 2}, {"user999": 999})
    assert (await iceberg.column("later"))[-1] is True
    assert list(filter(None, await iceberg.rescued())) == [{"scores.bo": "none"}]


MILLIS = {"type": "long", "logicalType": "timestamp-millis"}
ENUM = {"type": "enum", "name": "E", "symbols": ["A"]}
RECORD = {"type": "record", "name": "R", "fields": [{"name": "a", "type": "int"}]}
OTHER = {"type": "record", "name": "S", "fields": [{"name": "b", "type": "int"}]}
BRANCHES = [{"R": {"a": 1}, "S": None}, {"R": None, "S": {"b": 2}}]


@pytest.mark.parametrize(
    ("old", "new", "values", "expected"),
    [
        ("int", "double", [1, 1.5], [1, 1.5]),
        ("int", "float", [2**24 + 1, 1.5], [2**24 + 1, 1.5]),
        ("long", "double", [1, 1.5], [1, 1.5]),
        ("string", "bytes", ["é", b"\xff"], ["é".encode(), b"\xff"]),
        ("bytes", "string", [b"a", "b"], ["a", "b"]),
        ("long", MILLIS, [T0, T0], [NEW_YEAR, NEW_YEAR]),
        ("int", {"type": "int", "logicalType": "date"}, [1, 2], [date(1970, 1, n) for n in (2, 3)]),
        (
            "int",
            ["int", "string"],
            [1, "b"],
            [{"int": 1, "string": None}, {"int": None, "string": "b"}],
        ),
        (
            {"type": "map", "values": "int"},
            {"type": "map", "values": "double"},
            [{"a": 1}, {"b": 0.5}],
            [{"a": 1}, {"b": 0.5}],
        ),
        ("int", {"type": "array", "items": "int"}, [1, [2]], [[1], [2]]),
        (RECORD, "string", [{"a": 1}, "b"], ['{"a":1}', "b"]),
        ("string", "long", ["12", 13], [12, 13]),
        (MILLIS, "long", [T0, 5], [T0, 5]),
        ({"type": "int", "logicalType": "date"}, "int", [1, 2], [1, 2]),
        (ENUM, [ENUM, "int"], ["A", 1], [{"E": "A", "int": None}, {"E": None, "int": 1}]),
        (RECORD, [RECORD, OTHER], [{"a": 1}, {"b": 2}], BRANCHES),
        ([RECORD, OTHER], OTHER, [{"a": 1}, {"b": 2}], BRANCHES),
        ("string", RECORD, ['{"a": 1}', {"a": 2}], [{"a": 1}, {"a": 2}]),
    ],
)
async def test_a_column_follows_its_schema(iceberg, old, new, values, expected):
    await iceberg.declare(schema="REGISTRY")
    await evolved(iceberg, ("v", old), ("v", new), values)
    assert await iceberg.column("v") == [*expected, expected[0]]
    assert await iceberg.rescued() == [None] * 3


async def test_a_value_that_fits_no_longer_is_rescued_and_comes_back(lake):
    await lake.declare()
    await lake.deliver(connect("12", "string"), connect("twelve", "string"))
    await lake.deliver(connect(13, "int64"))
    assert await lake.column("v") == [12, None, 13]
    assert await lake.rescued() == [None, {"v": "twelve"}, None]
    await lake.deliver(connect("x", "string"))
    assert await lake.column("v") == ["12", "twelve", "13", "x"]
    assert await lake.rescued() == [None] * 4


async def test_an_older_record_of_another_partition_retypes_nothing(iceberg):
    await iceberg.declare(partitions=2)
    await iceberg.deliver(record(connect("new", "string"), at=T0 + 5))
    await iceberg.deliver(record(connect(1, "int64"), at=T0), partition=1)
    assert await iceberg.column("v") == ["new", "1"]


async def test_producers_that_disagree_do_not_rewrite_the_table_for_ever(iceberg):
    await iceberg.declare()
    with (
        mock.patch.object(rewrite, "plan", wraps=rewrite.plan) as plan,
        mock.patch("lakestream.tables.toolkit.retyping.MAX_RETYPES", 2),
    ):
        for n in range(4):
            await iceberg.deliver(connect(n, "int64"))
            await iceberg.deliver(connect("x", "string"))
    assert (plan.call_count, MAX_RETYPES) == (3, 16)
    assert await iceberg.column("v") == [text for n in "0123" for text in (n, "x")]


async def test_a_hint_types_a_new_column_and_the_table_is_partitioned_by_it(iceberg):
    hints = [
        {"name": "at", "type": "timestamptz"},
        {"name": "paid.at", "type": "timestamptz", "unit": "ms"},
        {"name": "total", "type": "decimal(12,2)"},
        {"name": "scores", "type": "map<string,long>"},
        {"name": "context", "type": "json"},
        {"name": "absent", "type": "long"},
    ]
    await iceberg.declare(
        columns=hints, table={"partitionBy": [{"column": "at", "transform": "DAY"}]}
    )
    value = {"at": "2026-01-01T01:00:00+01:00", "paid": {"at": T0}, "total": "10.50"}
    await iceberg.deliver(value | {"scores": {"a": 1}, "context": {"k": [1, None]}})
    (row,) = await iceberg.rows()
    assert {name: item for name, item in row.items() if not name.startswith("__")} == {
        "at": NEW_YEAR,
        "paid": {"at": NEW_YEAR},
        "total": Decimal("10.50"),
        "scores": {"a": 1},
        "context": '{"k":[1,null]}',
    }
    assert row["__rescued"] is None


async def test_changing_a_hint_retypes_without_a_new_record(lake):
    await lake.declare()
    await lake.deliver({"data": "x"}, {"data": "y"}, {"data": {"k": 1}}, {"data": [1.5]})
    assert await lake.rescued() == [None, None, {"data": {"k": 1}}, {"data": [1.5]}]
    await lake.set_policy(**hint("data", "json"))
    await lake.deliver()
    assert await lake.column("data") == ['"x"', '"y"', '{"k":1}', "[1.5]"]
    assert await lake.rescued() == [None] * 4
    await lake.set_policy(**hint("data", "string"))
    await lake.deliver()
    assert await lake.column("data") == ["x", "y", '{"k":1}', "[1.5]"]


async def test_a_wrong_unit_is_mended_and_a_pruned_hint_stays(iceberg):
    await iceberg.declare(**hint("at", "timestamptz", "ms"))
    await iceberg.deliver({"at": T0 // 1000})
    await iceberg.set_policy(**hint("at", "timestamptz", "s"))
    await iceberg.deliver()
    await iceberg.set_policy()
    await iceberg.deliver({"at": T0 // 1000})
    assert await iceberg.column("at") == [NEW_YEAR] * 2
    await iceberg.set_policy(**hint("at", "long"))
    await iceberg.deliver()
    assert await iceberg.column("at") == [T0 // 1000] * 2


async def test_a_hint_gives_an_undeclared_property_its_column(iceberg):
    await iceberg.declare(schema="REGISTRY")
    schema = {"type": "object", "properties": {"id": {"type": "integer"}}}
    frame = await iceberg.register("JSON", json.dumps(schema))
    await iceberg.deliver(frame + b'{"id": 1, "more": {"n": 5, "other": true}}')
    await iceberg.set_policy(**hint("more.n", "long"))
    await iceberg.deliver(frame + b'{"id": 2, "more": {"n": 6}}')
    assert await iceberg.column("more") == [{"n": 5}, {"n": 6}]
    assert await iceberg.rescued() == [{"more.other": True}, None]


async def test_a_hint_that_fits_the_rows_as_they_are_rewrites_nothing(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"n": 1})
    await iceberg.set_policy(**hint("n", "long"))
    with mock.patch.object(rewrite, "advance", side_effect=AssertionError):
        await iceberg.deliver({"n": 2.5})
    assert (await iceberg.column("n"), await iceberg.rescued()) == ([1, 3], [None, {"n": 2.5}])


@pytest.mark.parametrize("ids", [["1", "one"], ["1", "1.0"]])
async def test_a_hint_that_would_lose_or_merge_keys_is_refused(iceberg, ids):
    await iceberg.declare(**UPSERT)
    await iceberg.deliver(*({"id": id_, "v": id_} for id_ in ids))
    await iceberg.set_policy(**UPSERT, **hint("id", "long"))
    await iceberg.deliver()
    status = await iceberg.status()
    assert (status.state, status.message[:22]) == (State.SUSPENDED, "columns: the key 'id' ")
    await iceberg.set_policy(**UPSERT)
    await iceberg.deliver({"id": "1", "v": "again"})
    assert await iceberg.by_id() == {"1": "again", ids[1]: ids[1]}


async def test_a_rewrite_goes_on_over_attempts_and_shows_at_once(lake):
    await lake.declare()
    for n in range(3):
        await lake.deliver({"n": n})
    seen, advance = [], rewrite.advance

    def one_step(plan, table, policy, sink, seconds):
        seen.append([row["n"] for row in lake.harness.read(lake.namespace, "orders")])
        if len(seen) == 2:
            raise CommitConflict("the compactor died")
        return len(seen) > 1 and advance(plan, table, policy, sink, 0)

    await lake.set_policy(framework={"commit": {"retryDelayMs": 0}})
    with (
        mock.patch.object(rewrite, "advance", one_step),
        mock.patch.object(rewrite, "plan", wraps=rewrite.plan) as plan,
    ):
        await lake.deliver({"n": 0.5})
    assert (plan.call_count, await lake.column("n")) == (1, [0, 1, 2, 0.5])
    assert all(sorted(map(repr, rows)) == ["0", "1", "2"] for rows in seen)


@pytest.mark.parametrize("key", [{"k": 1}, {"meta": {"k": 1}}, 1])
async def test_a_key_may_be_a_member_of_a_struct(lake, key):
    await lake.declare(primaryKey=["meta.k"], framework={"writeMode": "UPSERT"})
    await lake.deliver({"meta": {"k": 1}, "v": "a"}, {"meta": {"k": 2}, "v": "b"})
    await lake.deliver({"meta": {"k": 2}, "v": "B"}, record(None, key))
    assert await lake.column("meta", "v") == [({"k": 2}, "B")]


async def test_a_key_whose_name_has_a_dot_is_that_field(iceberg):
    await iceberg.declare(primaryKey=["meta.k"], framework={"writeMode": "UPSERT"})
    await iceberg.deliver({"meta.k": 1, "v": "a"})
    await iceberg.deliver({"meta.k": 1, "v": "A"})
    assert await iceberg.column("meta.k", "v") == [(1, "A")]


async def test_a_struct_with_a_member_named_like_a_type_is_no_union(iceberg):
    await iceberg.declare(schema="REGISTRY")
    members = [{"name": name, "type": "string"} for name in ("street", "number")]
    address = {"street": "Elm", "number": "2"}
    await evolved(iceberg, ("v", "string"), ("v", RECORD | {"fields": members}), ["1 Oak", address])
    assert await iceberg.column("v") == [None, address, None]
    assert await iceberg.rescued() == [{"v": "1 Oak"}, None, {"v": "1 Oak"}]


@pytest.mark.parametrize(
    ("old", "new", "value", "expected"),
    [
        ("long", MILLIS, T0, T0),
        (MILLIS, "long", T0, NEW_YEAR),
        ("int", {"type": "int", "logicalType": "date"}, 1, 1),
    ],
)
async def test_a_key_that_gains_or_loses_a_logical_type_names_its_row(
    iceberg, old, new, value, expected
):
    await iceberg.declare(schema="REGISTRY", **UPSERT | {"primaryKey": ["v"]})
    await evolved(iceberg, ("v", old), ("v", new), [value, value])
    assert await iceberg.column("v", "__offset") == [(expected, 2)]


@pytest.mark.parametrize("name", ["v", "w"])
async def test_a_hinted_field_may_be_renamed(iceberg, name):
    policy = hint(name, "timestamptz", "ms") | {"evolution": {"renameColumn": True}}
    await iceberg.declare(schema="REGISTRY", **policy)
    await evolved(iceberg, ("v", "long"), {"name": "w", "type": "long", "aliases": ["v"]}, [T0, T0])
    assert await iceberg.column(name, "__rescued") == [(NEW_YEAR, None)] * 3


async def test_every_hint_is_reached_in_one_rewrite(lake):
    values = {
        "list<list<long>>": [[1]],
        "map<string,list<binary>>": {"a": ["QQ=="]},
        "list<map<string,time>>": [{"a": "12:00:00"}],
        "timestamp": "2026-01-01T00:00:00",
        "time": "12:00:00",
        "date": "2026-01-01",
        "float": 1,
        "decimal(5,0)": 1,
        "list<json>": [{"a": 1}],
    }
    row = {f"c{n}": value for n, value in enumerate(values.values())}
    await lake.declare()
    await lake.deliver(row)
    with mock.patch.object(rewrite, "plan", wraps=rewrite.plan) as plan:
        await lake.set_policy(columns=[{"name": f"c{n}", "type": t} for n, t in enumerate(values)])
        await lake.deliver(row)
    old, new = await lake.column(*row, "__rescued")
    assert (plan.call_count, old, old[-1]) == (1, new, None)


async def test_hints_for_fields_that_the_table_lacks_rewrite_nothing(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"a": {"b": 1}}, {"a": {"b": "x"}})
    hints = [("a.c", "json"), ("other", "long"), ("__offset__2", "string")]
    await iceberg.set_policy(columns=[{"name": name, "type": type_} for name, type_ in hints])
    with mock.patch.object(rewrite, "advance", side_effect=AssertionError):
        await iceberg.deliver({"a": {"b": 2}})
    assert await iceberg.column("__offset") == [0, 1, 2]


async def test_one_inexact_value_under_a_hint_for_a_list(iceberg):
    hints = {"n": "list<long>", "m": "list<map<string,long>>"}
    await iceberg.declare(columns=[{"name": n, "type": t} for n, t in hints.items()])
    await iceberg.deliver({"n": 1.5, "m": {"a": 1.5}})
    assert await iceberg.column("n", "m") == [([2], None)]
    assert await iceberg.rescued() == [{"n": 1.5, "m": {"a": 1.5}}]


async def test_a_value_that_is_too_deep_as_a_whole_is_rescued(iceberg):
    await iceberg.declare(**hint("v.x", "json"))
    value = {"v": {"x": json.loads("[" * 128 + "1" + "]" * 128)}}
    await iceberg.deliver(value)
    await iceberg.set_policy(**hint("v", "json"))
    await iceberg.deliver()
    assert await iceberg.rescued() == [value]


async def test_text_of_schemas_under_other_subjects_is_not_taken_for_plain_json(iceberg):
    await iceberg.declare(schema="REGISTRY")
    paid = await iceberg.avro(("v", "string"), name="Paid", part="Paid")
    await iceberg.deliver(paid(v='{"a":1}'), paid(v="no"))
    await iceberg.set_policy(**hint("v", "json"))
    await iceberg.deliver()
    assert await iceberg.column("v") == ['{"a":1}', "no"]
    await iceberg.set_policy(**hint("v", "map<string,long>"))
    await iceberg.deliver()
    assert await iceberg.column("v", "__rescued") == [({"a": 1}, None), (None, '{"v":"no"}')]


async def test_a_hinted_key_of_a_tombstone_may_be_of_either_kind(iceberg):
    await iceberg.declare(**UPSERT, **hint("id", "long"))
    await iceberg.deliver(*({"id": n, "v": n} for n in (1, "2", 3)))
    await iceberg.deliver(record(None, {"id": 1}), record(None, {"id": "2"}))
    assert await iceberg.by_id() == {3: 3}


async def test_a_rewrite_keeps_a_value_that_cannot_name_a_partition(lake):
    table = {"partitionBy": [{"column": "p", "transform": "IDENTITY"}]}
    await lake.declare(table=table)
    await lake.deliver({"p": "a"}, {"p": ""})
    before = await lake.column("p", "__rescued")
    await lake.set_policy(table=table, **hint("p", "string"))
    await lake.deliver()
    assert await lake.column("p", "__rescued") == before


async def test_a_field_named_rescued_from_before_the_name_was_reserved(iceberg):
    await iceberg.declare()
    with mock.patch("lakestream.tables.toolkit.columns.RESCUED_FIELD", pa.field("__rescued", "i8")):
        await iceberg.deliver({"n": 1})
    await iceberg.deliver({"n": 0.5}, {"n": "x"})
    assert await iceberg.column("n", "__rescued") == [(1, None), (0.5, None), (None, '{"n":"x"}')]


async def test_a_partition_column_follows_a_fraction_exactly(lake):
    await lake.declare(table={"partitionBy": [{"column": "n", "transform": "IDENTITY"}]})
    await lake.deliver({"n": 10})
    await lake.deliver({"n": 10.5})
    assert await lake.column("n", "__rescued") == [(10, None), (Decimal("10.5"), None)]


async def test_a_table_that_cannot_follow_a_field_rescues_its_values(iceberg):
    layout = {"partitionBy": [{"column": "v", "transform": "DAY"}]}
    await iceberg.declare(table=layout, framework={"commit": {"retryDelayMs": 0}})
    await iceberg.deliver(connect(1, "int32", "io.debezium.time.Date"))
    await iceberg.deliver(connect("1970-01-03", "string"), connect("soon", "string"))
    assert (await iceberg.status()).state == State.RUNNING
    assert await iceberg.column("v") == [date(1970, 1, 2), date(1970, 1, 3), None]
    assert await iceberg.rescued() == [None, None, {"v": "soon"}]
