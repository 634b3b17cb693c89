"""A policy's transform, on every sink where the sink bears on it."""

import hashlib
import json
from datetime import UTC, date, datetime
from unittest import mock

import pytest

from lakestream.admin.redrives import ask_for_redrive
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.prepare import transform_inputs, transformed
from tests.support.lake import DEBEZIUM, UPSERT, change, record
from tests.support.transforms import assert_nowhere, transform

UNCHANGED = "__debezium_unavailable_value"


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


async def test_records_are_filtered_computed_dropped_and_partitioned(lake):
    region = {"column": "region", "transform": "EXPRESSION", "parameter": "left(postcode, 2)"}
    await lake.declare(
        **transform(
            "kind = 'paid'",
            ["card", "postcode", "address.street", "__key", "__headers"],
            city="upper(address.city)",
            email="sha256(email)",
            cents="cast(amount as bigint) * 100",
            origin="header('origin')",
        ),
        table={"partitionBy": [region]},
    )

    def order(n, **fields):
        address = {"city": "Oslo", "street": "SECRET"}
        value = {"id": n, "kind": "paid", "email": "SECRET@x", "card": "SECRET", "amount": "7"}
        value |= {"postcode": "NW1", "address": address} | fields
        return record(value, b"SECRET", headers=[("origin", b"web"), ("token", b"SECRET")])

    await lake.deliver(order(0, postcode=None))
    await lake.deliver(order(1), order(2, kind="open"), order(3, amount="SECRET"), b"{SECRET")
    await lake.deliver(
        order(5, card={"n": "SECRET"}, address=[{"street": "SECRET", "n": 1}], id="x")
    )

    rows = await lake.column("id", "city", "email", "cents", "origin", "region", "__key")
    same = sha("SECRET@x"), 700, "web"
    assert rows == [
        (0, "OSLO", *same, None, None),
        (1, "OSLO", *same, "NW", None),
        (None, None, *same, "NW", None),
    ]
    assert (await lake.column("address"))[:2] == [{"city": "Oslo"}] * 2
    assert (await lake.rescued())[2] == {"id": "x", "address": [{"n": 1}]}
    assert await lake.letters("__offset", "payload", "__key") == [(3, None, None), (4, None, None)]
    status = await lake.status()
    assert (status.state, status.filtered, status.transform_offsets) == ("RUNNING", 1, (0,))
    assert (await lake.letters("failure_reason"))[0] == (
        "transform.columns[2] (cents): a value cannot be converted"
    )
    await assert_nowhere(lake, "SECRET")


async def test_a_version_that_fails_the_filter_deletes_its_row_under_a_masked_key(lake):
    await lake.declare(**UPSERT, **transform("v > 0", id="sha256(id)"))
    await lake.deliver(*(record({"id": f"SECRET{n}", "v": 1}, b"SECRET%d" % n) for n in range(5)))
    await lake.deliver(
        {"id": "SECRET0", "v": 0},
        record(None, b"SECRET1"),
        record(None, {"id": "SECRET2"}),
        {"id": "SECRET3", "v": 0},
        {"id": "SECRET3", "v": 3},
        {"heartbeat": True},
    )
    assert await lake.by_id() == {sha("SECRET3"): 3, sha("SECRET4"): 1}
    assert (await lake.status()).filtered == 3
    await assert_nowhere(lake, "SECRET")


async def test_change_events_follow_a_masked_key_and_a_filter(lake):
    await lake.declare(**DEBEZIUM, **transform("v > 0", id="md5(id)", note="upper(note)"))
    ids = [f"SECRET{n}" for n in range(6)]
    masked = [hashlib.md5(each.encode()).hexdigest() for each in ids]
    await lake.deliver(*(change("c", after={"id": i, "v": 1, "note": "long"}) for i in ids[:5]))
    await lake.deliver(
        change("u", after={"id": ids[0], "v": 0, "note": "x"}),
        change("d", before={"id": ids[1]}),
        record(None, {"id": ids[1]}),
        change("u", after={"id": ids[2], "v": 2, "note": UNCHANGED}),
        change("u", {"id": ids[3], "v": 1}, {"id": ids[5], "v": 5, "note": UNCHANGED}),
        change("d", key={"id": ids[4]}),
    )
    assert await lake.column("id", "v", "note") == [(masked[2], 2, "LONG"), (masked[5], 5, "LONG")]
    await assert_nowhere(lake, "SECRET")


async def test_an_edit_applies_from_the_next_commit(lake):
    await lake.declare(partitions=2)
    await lake.deliver({"n": "1", "pin": 1234, "card": "a"}, {"n": "2", "pin": 1, "card": "b"})
    assert (await lake.status()).transform_offsets is None
    await lake.set_policy(**transform(drop=["card"], pin="repeat('*', 4)", n="n::bigint"))
    await lake.deliver({"n": "3", "pin": 5678, "card": "c"})
    assert await lake.column("n", "pin", "card", "__rescued") == [
        (1, "1234", "a", None),
        (2, "1", "b", None),
        (3, "****", None, None),
    ]
    assert (await lake.status()).transform_offsets == (2, 0)


async def test_a_redrive_reads_withheld_records_from_the_log(lake):
    await lake.declare(**transform(drop=["card"], n="cast(n as int)"))
    await lake.deliver(*(record({"n": n, "card": "SECRET"}, b"k") for n in ("1", "x", "2", "y")))
    await lake.set_policy(**transform(drop=["card"], n="cast(replace(n, 'x', '9') as int)"))
    await ask_for_redrive(lake.engine.catalog, "orders")
    await lake.deliver()
    assert await lake.column("n", "__key") == [(1, b"k"), (9, b"k"), (2, b"k")]
    assert await lake.letters("__offset", "payload") == [(3, None)]
    await assert_nowhere(lake, "SECRET")


async def test_a_letter_whose_record_has_left_the_log_stays(iceberg):
    await iceberg.declare(**transform(n="cast(n as int)"))
    await iceberg.deliver({"n": "1"}, {"n": "x"})
    await iceberg.drop()
    await iceberg.declare(**transform(n="try_cast(n as int)"))
    await iceberg.deliver({"n": "2"}, {"n": "3"})
    await ask_for_redrive(iceberg.engine.catalog, "orders")
    await iceberg.deliver()
    assert sorted(await iceberg.column("n")) == [1, 2, 3]
    (reason,) = await iceberg.letters("failure_reason")
    assert "the log no longer has its record" in reason


async def test_the_dead_letter_topic_and_the_log_get_no_hidden_value(iceberg, caplog):
    await iceberg.declare("rejects", enabled=False)
    handling = {"errorHandling": {"mode": "LOG", "dlqTopic": "rejects"}}
    await iceberg.declare(framework=handling, **transform(pin="cast(pin as int)"))
    await iceberg.deliver(record({"pin": "SECRET"}, b"SECRET", headers=[("h", b"SECRET")]))
    await iceberg.set_policy("rejects")
    await iceberg.deliver()
    (letter,) = await iceberg.rows("rejects")
    assert "lakestream.error.offset" in repr(letter) and "transform.columns[0]" in caplog.text
    assert "SECRET" not in repr(letter) + caplog.text


async def test_values_without_a_schema_do_not_carry_dropped_fields_into_the_table(iceberg):
    await iceberg.declare(schema="REGISTRY", **transform(drop=["card"]))
    await iceberg.deliver({"id": 1, "card": "SECRET"})
    assert "schema.type" in (await iceberg.letters("failure_reason"))[0]
    await assert_nowhere(iceberg, "SECRET")


async def test_expressions_see_a_declared_schema_after_its_hints(iceberg):
    await iceberg.declare(
        schema="REGISTRY",
        columns=[{"name": "at", "type": "timestamptz", "unit": "s"}],
        table={"partitionBy": [{"column": "day", "transform": "MONTH"}]},
        **transform(drop=["card"], day='cast("at" as date)', pin="'*'", tier="lower(tier)"),
    )
    old = await iceberg.avro(("at", "long"), ("card", "string"), ("pin", "int"))
    tier = {"name": "tier", "type": ["null", "string"], "default": None}
    new = await iceberg.avro(("at", "long"), ("card", "string"), ("pin", "int"), tier)
    await iceberg.deliver(old(at=86_400, card="SECRET", pin=1))
    await iceberg.deliver(new(at=0, card="SECRET", pin=1, tier="GOLD"))
    assert await iceberg.column("at", "day", "pin", "tier", "__rescued") == [
        (datetime(1970, 1, 2, tzinfo=UTC), date(1970, 1, 2), "*", None, None),
        (datetime(1970, 1, 1, tzinfo=UTC), date(1970, 1, 1), "*", "gold", None),
    ]
    await assert_nowhere(iceberg, "SECRET")


async def test_a_computed_record_key_is_the_key_of_rows_and_tombstones(iceberg):
    keyed = {"primaryKey": ["__key"], "framework": {"writeMode": "UPSERT"}}
    await iceberg.declare(**keyed, **transform("v > 0", __key="sha256(__key)"))
    await iceberg.deliver(*(record({"v": 1}, b"SECRET%d" % n) for n in range(3)))
    await iceberg.deliver(record(None, b"SECRET0"), record({"v": 0}, b"SECRET1"))
    assert await iceberg.column("__key") == [sha("SECRET2").encode()]


async def test_a_renamed_number_is_deleted_by_a_bare_key(iceberg):
    keyed = {"primaryKey": ["k"], "framework": {"writeMode": "UPSERT"}}
    await iceberg.declare(**keyed, **transform(drop=["id"], k="id + 100"))
    await iceberg.deliver({"id": 1}, {"id": 2})
    await iceberg.deliver(record(None, b"1"))
    assert await iceberg.column("k") == [102]


async def test_an_update_that_moves_a_row_out_of_the_filter_deletes_it(iceberg):
    await iceberg.declare(**DEBEZIUM, primaryKey=["name"], **transform("v > 0"))
    await iceberg.deliver(*(change("c", after={"id": n, "name": f"n{n}", "v": 1}) for n in (1, 2)))
    await iceberg.deliver(change("u", after={"id": 1, "name": "other", "v": 0}))
    assert await iceberg.column("name") == ["n2"]


async def test_a_source_table_without_a_key_is_filtered_and_masked(iceberg):
    def event(op, before=None, after=None):
        return {"before": before, "after": after, "source": {"connector": "postgresql"}, "op": op}

    await iceberg.declare(**DEBEZIUM, **transform("v > 0", ["name"], tag="upper(name)"))
    a, b, c = ({"name": name, "v": 1} for name in "abc")
    await iceberg.deliver(event("c", after=a), event("c", after=b), event("c", after=c))
    await iceberg.deliver(event("d", b), event("u", c, c | {"v": 0}))
    await iceberg.deliver(event("u", c | {"v": 0}, c | {"v": 2}))
    assert await iceberg.column("tag", "v") == [("A", 1), ("C", 2)]


async def test_an_edit_of_how_keys_are_computed_waits_for_a_rebuild(iceberg):
    await iceberg.declare(**UPSERT)
    await iceberg.deliver({"id": "a", "v": 1})
    await iceberg.set_policy(**UPSERT, **transform(id="upper(id)"))
    await iceberg.deliver({"id": "a", "v": 2})
    status = await iceberg.status()
    assert status.state == "SUSPENDED" and "rebuildToken" in status.message
    await iceberg.set_policy(**UPSERT, **transform(id="upper(id)"), rebuildToken="1")
    await iceberg.deliver()
    assert await iceberg.by_id() == {"A": 2}


async def test_the_compactor_refuses_an_expression_by_name(iceberg):
    await iceberg.declare(**transform(at="now()"))
    await iceberg.deliver({"id": 1})
    status = await iceberg.status()
    assert (status.state, await iceberg.rows()) == ("SUSPENDED", None)
    assert "transform.columns[0].expression: the function now is not allowed" in status.message


async def test_a_removed_policy_uncovers_nothing_until_another_is_declared(iceberg):
    await iceberg.declare(**transform(name="upper(name)"))
    await iceberg.set_baseline(**transform(drop=["card"]))
    value = {"name": "ada", "card": "SECRET"}
    await iceberg.deliver(value)
    await iceberg.set_baseline()
    await iceberg.deliver(value)
    await iceberg.update(policy=None)
    await iceberg.set_baseline(**transform(drop=["card"]))
    await iceberg.deliver(value)
    assert "a former policy still applies" in (await iceberg.status()).message
    await iceberg.set_policy()
    await iceberg.deliver(value)
    assert await iceberg.column("name") == ["ADA", "ADA", "ADA", "ada"]
    assert (await iceberg.status()).message == ""
    await assert_nowhere(iceberg, "SECRET")


async def test_additional_tables_route_by_their_own_filters_under_the_baselines_drop(iceberg):
    await iceberg.declare(**transform(kind="upper(kind)"))
    await iceberg.set_baseline(**transform(drop=["card"]))
    await iceberg.add_table("paid", **transform("kind = 'paid'"))
    await iceberg.update(policy=None)
    await iceberg.deliver({"kind": "paid", "card": "SECRET"}, {"kind": "open"})
    assert await iceberg.column("kind") == ["PAID", "OPEN"]
    assert await iceberg.column("kind", table="paid") == ["paid"]
    assert "SECRET" not in repr(await iceberg.rows("paid"))


async def test_a_block_ends_where_its_computed_columns_grow_too_large(iceberg, monkeypatch):
    for module in (transform_inputs, transformed):
        monkeypatch.setattr(module, "MAX_COMPUTED_BYTES", 100_000)
    await iceberg.declare(**transform(padding="repeat('x', 30000)"))
    with mock.patch.object(
        ClaimedTable, "commit", autospec=True, side_effect=ClaimedTable.commit
    ) as commit:
        await iceberg.deliver(*({"id": n} for n in range(7)))
    assert await iceberg.column("id") == list(range(7))
    assert [len(call.args[1]) for call in commit.call_args_list] == [3, 3, 1]


async def test_rescued_values_keep_all_but_the_hidden_fields(iceberg):
    await iceberg.declare(**transform(drop=["user.ssn", "card"]))
    await iceberg.deliver({"user": "ada"})
    await iceberg.deliver(
        {"user": {"SSN": "SECRET", "age": 3}},
        [{"card": "SECRET", "n": 1}],
        json.dumps({"card": "SECRET"}),
    )
    assert await iceberg.rescued() == [None, {"user": {"age": 3}}, {"$": [{"n": 1}]}, None]


def note(op, v, text=UNCHANGED, id_=1):
    return change(op, after={"id": id_, "v": v, "note": text})


@pytest.mark.parametrize("together", [True, False])
async def test_a_row_that_comes_back_into_the_filter_without_its_values_stops(lake, together):
    await lake.declare(**DEBEZIUM, **transform("v > 0"))
    events = note("c", 1, "long"), note("c", 1, "other", 2), note("u", 2, id_=2), note("u", 0)
    await (lake.produce if together else lake.deliver)(*events)
    await lake.deliver(note("u", 3))
    status = await lake.status()
    assert status.state == "SUSPENDED" and "offset 4" in status.message
    assert "leaves out note" in status.message and "REPLICA IDENTITY FULL" in status.message
    assert await lake.column("id", "v", "note") == [(2, 2, "other")]
    await lake.set_policy(**DEBEZIUM, **transform("v > 0", ["note"]))
    await lake.deliver()
    assert await lake.by_id() == {1: 3, 2: 2}


async def test_a_redrive_does_not_write_a_row_without_its_values(iceberg):
    framework = {"writeMode": "CDC", "errorHandling": {"mode": "LOG"}}
    await iceberg.declare(framework=framework, **transform("v > 0"))
    await iceberg.deliver(note("c", 0, "long"), note("u", 1), note("u", 2))
    await iceberg.deliver(note("u", 1, id_=2), note("u", 2, "whole", 2))
    await ask_for_redrive(iceberg.engine.catalog, "orders")
    await iceberg.deliver()
    assert await iceberg.column("id", "note") == [(2, "whole")]
    assert await iceberg.letters("__offset") == [1, 2]
