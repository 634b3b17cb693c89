"""Policies with `additional: true`, as people declare, mistype, rename and prune them."""

import json
import re

import pytest

from lakestream.api.safeguards import HOLD_MS
from lakestream.api.tables import MAX_ADDITIONAL, tables_of
from lakestream.roles.gc import apply_retention
from lakestream_operator.manifests.validate import validate
from lakestream_operator.resources import Invalid, parse
from tests.support.manifests import HOME, as_yaml, baseline, catalog, policy, stream

JSON = {"schema": {"type": "JSON"}}
SHORT_LIVED = stream(config={"retention.ms": 0}, **JSON)


def additional(name="paid", table=None, of="orders", **spec):
    identifier = {"namespace": HOME, "name": table or name}
    return policy(name, of=of, additional=True, tableIdentifier=identifier, **spec)


def tables(operator, topic="orders"):
    found = tables_of(operator.catalog, operator.topic(topic))
    return {table.policy_name: table.resolution.table.name for table in found}


async def start_after_retention(lake):
    await apply_retention(lake.engine)
    return (await lake.bounds()).start


def test_it_needs_a_table_s_name():
    refused = parse(policy(additional=True))
    assert isinstance(refused, Invalid)
    assert "needs streamRef and tableIdentifier" in str(refused.problems)


async def test_it_inherits_from_the_baseline_and_not_from_the_main_policy(operator, lake):
    main = policy(primaryKey=["id"], framework={"writeMode": "UPSERT"})
    strict = additional(framework={"errorHandling": {"mode": "SUSPEND"}})
    typed = baseline(columns=[{"name": "id", "type": "string"}])
    await operator.apply(typed, stream(**JSON), main, strict, additional("history"))
    await lake.deliver({"id": 1}, {"id": 1})
    assert await lake.column("id") == ["1"]
    assert await lake.column("id", table="history") == ["1", "1"]

    await operator.apply(policy(enabled=False))
    await lake.deliver(b"bad")
    await operator.apply()
    assert operator.reasons(strict) == ["TableSuspended"]
    assert operator.condition(additional("history")).details["streams"]["running"] == 1
    assert operator.condition(typed).details["streams"] == {"total": 2, "running": 1}
    details = operator.condition(stream()).details
    shown = [(t["policy"], t["state"], t["materialized"]) for t in details["additionalTables"]]
    assert shown == [("history", "RUNNING", 3), ("paid", "SUSPENDED", 2)]
    assert "materialization" not in details
    assert (
        "orders in lake.data.history are bad" in operator.condition(additional("history")).message
    )


async def test_a_refused_one_leaves_the_others_and_is_waited_for(operator, lake):
    typo = additional("typo", catalogRef="lakes")
    await operator.apply(baseline(), SHORT_LIVED, additional(), typo)
    assert operator.reasons(stream(), additional(), typo) == ["Applied"] * 2 + ["CatalogNotFound"]
    await lake.deliver({"id": 1})
    assert await start_after_retention(lake) == 0

    await operator.apply(additional("typo"), additional(framework={"startOffset": 1}))
    assert operator.reasons(typo, additional()) == ["Applied", "FieldRefused"]
    await lake.deliver({"id": 2})
    assert await lake.column("id", table="typo") == await lake.column("id", table="paid") == [1, 2]
    assert await start_after_retention(lake) == 2


@pytest.mark.parametrize(
    ("rival", "writer"),
    [
        (additional("second", "orders"), "the stream's main policy"),
        (additional("second", "paid"), "MaterializationPolicy paid"),
        (additional("second", "sales"), "topic sales"),
        (additional("second", "paid", of="sales"), "topic orders"),
        (policy(tableIdentifier={"namespace": HOME, "name": "paid"}), "MaterializationPolicy paid"),
    ],
)
async def test_a_table_has_one_policy(operator, rival, writer):
    await operator.apply(catalog(), baseline(), stream(), stream("sales"), additional())
    await operator.apply(rival)
    assert operator.reasons(rival, additional()) == ["TableConflict", "Applied"]
    assert f"already written by {writer}" in operator.condition(rival).message
    assert tables(operator) == {"": "orders", "paid": "paid"}


async def test_a_later_baseline_does_not_take_the_table(operator):
    own = additional("paid", "orders", catalogRef="lake")
    await operator.apply(catalog(), stream(), own)
    await operator.apply(baseline())
    assert operator.reasons(stream(), own) == ["TableConflict", "Applied"]
    assert tables(operator) == {"paid": "orders"}


async def test_a_pruned_one_is_held_and_goes_on_where_it_was(operator, lake):
    await operator.apply(baseline(), SHORT_LIVED, additional())
    await lake.deliver({"id": 1})
    await operator.remove(additional())
    await lake.deliver({"id": 2})
    await operator.apply(policy())  # The main table's policy says nothing of that one.
    assert operator.reasons(stream()) == ["TableHeld"]
    assert "declare paid with enabled: false" in operator.condition(stream()).message
    assert await start_after_retention(lake) == 1

    await operator.apply(additional("renamed", "paid"))
    assert await start_after_retention(lake) == 1
    await lake.deliver()
    assert await lake.column("id", table="paid") == [1, 2]
    assert (await start_after_retention(lake), operator.topic().holds) == (2, ())


@pytest.mark.parametrize("end", ["time", "disabled", "moved"])
async def test_a_hold_ends(operator, lake, wait, end):
    await operator.apply(baseline(), SHORT_LIVED, additional())
    await lake.deliver({"id": 1})
    await operator.remove(additional())
    await lake.deliver({"id": 2})
    if end == "time":
        wait(HOLD_MS)
    else:
        await operator.apply(
            additional(enabled=False) if end == "disabled" else additional("paid", "new")
        )
        await lake.deliver()
    assert (await start_after_retention(lake), operator.topic().holds) == (2, ())


async def test_it_is_held_when_the_baseline_that_gave_its_catalog_goes(operator, lake):
    await operator.apply(baseline(), SHORT_LIVED, additional(), policy(catalogRef="lake"))
    await lake.deliver({"id": 1})
    await operator.remove(baseline())
    await lake.deliver({"id": 2})
    assert (tables(operator), await start_after_retention(lake)) == ({"": "orders"}, 1)


async def test_it_outlasts_its_stream_resource_and_its_own_suspension(operator):
    await operator.apply(catalog(), baseline(), stream(), additional())
    await operator.apply(additional("paid", "other", suspend=True))
    await operator.remove(stream())
    assert tables(operator) == {"": "orders", "paid": "paid"}
    await operator.remove(additional())
    assert tables(operator) == {"": "orders"}


async def test_a_policy_becomes_additional_and_main_again(operator, lake):
    main = policy("paid", of="orders", tableIdentifier={"namespace": HOME, "name": "paid"})
    await operator.apply(baseline(), stream(**JSON), main)
    await lake.deliver({"id": 1}, b"bad")
    for body, expected in (additional(), {"": "orders", "paid": "paid"}), (main, {"": "paid"}):
        await operator.apply(body)
        assert tables(operator) == expected
        await lake.deliver({"id": 2})
    assert await lake.column("id", table="paid") == [1, 2, 2]
    assert (await lake.status()).dead_letters == 1


async def test_the_newest_beyond_the_limit_is_refused(operator):
    many = [additional(f"table-{n}") for n in range(MAX_ADDITIONAL + 1)]
    await operator.apply(catalog(), baseline(), stream(), *many)
    assert operator.reasons(*many) == ["Applied"] * MAX_ADDITIONAL + ["InvalidSpec"]


async def test_one_that_was_never_accepted_leaves_no_hold(operator, lake):
    typo = additional("typo", catalogRef="lakes")
    await operator.apply(baseline(), SHORT_LIVED, typo)
    await lake.deliver({"id": 1})
    await operator.remove(typo)
    await lake.deliver()
    assert operator.reasons(stream()) == ["Applied"]
    assert await start_after_retention(lake) == 1


async def test_a_refused_one_does_not_end_the_hold_of_its_name(operator, lake):
    await operator.apply(baseline(), SHORT_LIVED, additional())
    await lake.deliver({"id": 1})
    await operator.remove(additional())
    await operator.apply(additional(catalogRef="lakes"))
    await operator.remove(additional())
    assert [hold.table for hold in operator.topic().holds] == ["lake.data.paid"]


async def test_on_a_quiet_topic_a_table_that_becomes_additional_stays_running(operator, lake):
    own = {"catalogRef": "lake", "tableIdentifier": {"namespace": HOME, "name": "paid"}}
    await operator.apply(stream(**JSON), policy("paid", of="orders", **own))
    await lake.deliver({"id": 1}, b"bad")
    for is_additional, name in (True, "paid"), (False, ""):
        await operator.apply(policy("paid", of="orders", additional=is_additional, **own))
        await lake.deliver()
        status = await lake.status(of=name)
        assert (status.state, status.dead_letters, status.materialized) == ("RUNNING", 1, 2)


async def test_one_that_moves_by_its_connection_is_waited_for_and_filled(operator, lake, tmp_path):
    def connection(name):
        return {"uri": f"sqlite:///{tmp_path}/{name}.db", "warehouse": f"file://{tmp_path}/{name}"}

    outside = catalog(
        "outside", connection={"type": "sql", **connection("a")}, allowedOverrides=["uri"]
    )
    await operator.apply(outside, SHORT_LIVED, additional(catalogRef="outside"))
    await lake.deliver({"id": 1})
    moved = {"uri": connection("b")["uri"]}
    await operator.apply(additional(catalogRef="outside", connectionOverrides=moved))
    assert operator.reasons(additional()) == ["Applied"]
    assert await start_after_retention(lake) == 0
    await lake.deliver()
    status = await lake.status(of="paid")
    assert (status.state, status.materialized) == ("RUNNING", 1)


async def test_a_baseline_that_takes_over_a_pruned_one_s_table_uncovers_nothing(operator, lake):
    own = additional("paid", "orders", catalogRef="lake", transform={"drop": ["card"]})
    await operator.apply(stream(**JSON), own)
    await operator.apply(baseline())
    await lake.deliver({"id": 1, "card": "4111"})
    await operator.remove(own)
    await lake.deliver({"id": 2, "card": "5500"})
    assert {row["id"]: row.get("card") for row in await lake.rows()} == {1: None, 2: None}


def test_validate_names_checks_and_tries_each_table(tmp_path, capsys):
    fields = [{"name": "kind", "type": "string"}]
    definition = json.dumps({"type": "record", "name": "Order", "fields": fields})
    declared = stream(schema={"type": "AVRO", "definition": definition})
    manifest, sample = tmp_path / "all.yaml", tmp_path / "sample.jsonl"
    sample.write_text('{"kind": "paid"}\n{"kind": "sent"}\n')

    def output(condition, **options):
        paid = additional(transform={"filter": condition})
        manifest.write_text(as_yaml(catalog(), baseline(), declared, paid))
        validate([manifest], HOME, as_json=False, sample=sample, **options)
        return capsys.readouterr().out

    assert "-> lake.data.orders, lake.data.paid" in output("kind = 'paid'")
    assert "filtered" not in output("kind = 'paid'")
    assert "2: filtered" in output("kind = 'paid'", table_name="paid")
    assert re.search(r"paid.*spec.transform.filter.*kynd", output("kynd = 'paid'"))
