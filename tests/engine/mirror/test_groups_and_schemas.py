"""A mirror copies group offsets and schema ids unchanged, and replaces none that are local."""

import json

import pytest

from lakestream.api.mirrors import Selection
from lakestream.groups.sql.groups import offsets
from lakestream.kafka.wire.errors import Code
from lakestream.mirror import groups
from lakestream.mirror.sql import groups as group_rows
from lakestream.mirror.sql.schemas import SCHEMA_ID_LEAP
from lakestream.registry import sql as registry_sql
from tests.support.clients import produce
from tests.support.mirrors import avro, framed, register, registry
from tests.support.waiting import DEADLINE, free_port, until
from tests.support.wire import Wire


def test_offsets_are_copied_until_the_group_is_used_here(source, target, here):
    for name in ("orders", "other"):
        produce(source.address, source.create(name), [b"0", b"1", b"2"])
    source.commit("app", "orders", {0: 1}, metadata="note", leader_epoch=0)
    source.commit("app", "other", {0: 1})
    source.commit("skipped", "orders", {0: 1})
    target.mirror(source.address, groups=Selection(("*",), ("skip*",)))
    until(lambda: here.committed("app") == {("orders", 0): 1, ("other", 0): 1})
    target.reaches("orders", 3)
    assert here.committed("skipped") == {}

    with Wire(target.address) as wire:

        def fetch(stable):
            asked = [{"name": "orders", "partition_indexes": [0]}]
            answer = wire.call(
                "OffsetFetch", 7, group_id="app", topics=asked, require_stable=stable
            )
            return answer.topics[0].partitions[0]

        found = fetch(True)
        assert (found.committed_leader_epoch, found.metadata[:4]) == (-1, "note")
        source.commit("app", "orders", {0: 4})  # Beyond the copy's end, a consumer would reset.
        until(lambda: fetch(True).error_code == Code.UNSTABLE_OFFSET_COMMIT)
        assert fetch(False).error_code == Code.COORDINATOR_LOAD_IN_PROGRESS

    member = here.consumer("app")
    member.subscribe(["orders"])
    until(lambda: member.poll(0.05) or member.assignment())
    produce(source.address, "orders", [b"3", b"4"])
    assert member.poll(DEADLINE).value() == b"4"
    member.close()
    source.commit("app", "orders", {0: 2})
    source.commit("app", "other", {0: 3})
    target.says("its offsets in orders are no longer copied", "groups_message")
    until(lambda: here.committed("app") == {("orders", 0): 5, ("other", 0): 3})


def test_schemas_keep_ids_versions_references_and_deletions(source, origin, target):
    def everything(broker):
        listed = registry(broker.url, "/schemas?deleted=true")
        inherited = registry(broker.url, "/config/parts-value?defaultToGlobal=true")
        return listed, registry(broker.url, "/schemas"), inherited

    origin.run(lambda e: e.metadata.write(registry_sql.skip_schema_ids, 40, watermark=False))
    registry(origin.url, "/config", {"compatibility": "NONE"}, "PUT")
    register(origin.url, "unmirrored-value", avro("Unused"))
    register(origin.url, "parts-value", avro("Part", "n"))
    whole = {"type": "record", "name": "Order", "fields": [{"name": "part", "type": "Part"}]}
    references = [{"name": "Part", "subject": "parts-value", "version": 1}]
    for schema in (avro("Order", "a"), avro("Order", "b"), avro("Order", "c")):
        first = register(origin.url, "orders-value", schema)
    register(
        origin.url, "orders-value", whole, references=references, metadata={"tags": {"a": ["x"]}}
    )
    registry(origin.url, "/config/orders-value", {"compatibility": "FULL"}, "PUT")
    for path in ("1", "1?permanent=true", "2"):
        registry(origin.url, f"/subjects/orders-value/versions/{path}", method="DELETE")
    borrowed = register(origin.url, "elsewhere-value", avro("Borrowed", "x"))
    produce(source.address, source.create("orders"), [framed(borrowed, avro("Borrowed", "x"), x=1)])
    # The same schema has another id here already, so the source's becomes its alias.
    assert register(target.url, "mine", avro("Order", "c")) == 1

    target.mirror(source.address, source={"registry_url": f"{origin.url}/registry"})
    target.reaches("orders", 1)
    assert "Borrowed" in registry(target.url, f"/schemas/ids/{borrowed}")["schema"]
    listed, live, config = everything(target)
    expected = everything(origin)

    def shared(versions):
        others = ("mine", "unmirrored-value")
        return [
            {**v, "guid": v["id"] == first or v["guid"]}
            for v in versions
            if v["subject"] not in others
        ]

    assert (shared(listed), shared(live), config) == (*map(shared, expected[:2]), expected[2])
    assert "unmirrored-value" not in registry(target.url, "/subjects")
    assert registry(target.url, "/config/orders-value")["compatibilityLevel"] == "FULL"
    lookup = {"schema": json.dumps(avro("Order", "c"))}
    assert registry(target.url, "/subjects/orders-value", lookup)["id"] == first
    assert register(target.url, "new", avro("New")) > SCHEMA_ID_LEAP

    registry(origin.url, "/subjects/orders-value/versions/3", method="DELETE")
    until(lambda: registry(target.url, "/subjects/orders-value/versions") == [4])


def test_records_wait_for_their_schemas_and_a_conflict_stops_only_them(source, origin, target):
    schema = avro("Order", "id")
    produce(source.address, source.create("plain"), [b"text"])
    schema_id = register(origin.url, "orders-value", schema)
    produce(source.address, source.create("orders"), [framed(schema_id, schema, id=7)])
    assert register(target.url, "mine", avro("Mine")) == schema_id

    target.mirror(source.address, source={"registry_url": f"http://127.0.0.1:{free_port()}"})
    target.topic("orders", "Failed", "its records wait for their schemas", lag=1)
    target.says("the source's registry", "schemas_message")
    target.reaches("plain", 1)
    target.mirror(source.address, source={"registry_url": f"{origin.url}/registry"})
    target.topic("orders", "Failed", f"id {schema_id}, of subject orders-value, stands for another")
    assert "Mine" in registry(target.url, f"/schemas/ids/{schema_id}")["schema"]

    for query in ("", "?permanent=true"):
        registry(target.url, f"/subjects/mine{query}", method="DELETE")
    target.topic("orders", lag=0)
    until(lambda: not target.status().schemas_message)


def test_the_subject_of_another_namespaces_topic_is_not_taken(source, origin, target):
    schema = avro("Payment", "n")
    schema_id = register(origin.url, "payments-value", schema)
    produce(source.address, source.create("orders"), [framed(schema_id, schema, n=1)])
    target.edit(lambda draft: draft.create_topic("bank", "payments"))
    target.mirror(source.address, source={"registry_url": f"{origin.url}/registry"})
    target.topic("orders", "Failed", "subject payments-value belongs to another namespace")
    assert registry(target.url, "/subjects") == []

    register(origin.url, "refunds-value", schema)  # Any other holder of the id will do.
    target.reaches("orders", 1)
    assert registry(target.url, "/subjects") == ["refunds-value"]


def test_an_idle_groups_offsets_are_not_written_again(source, target, here, monkeypatch):
    monkeypatch.setattr(groups, "_REFRESH_SECONDS", 0)
    source.create("orders")
    source.commit("idle", "orders", {0: 0})
    target.mirror(source.address)

    def stored_at():
        query = offsets.select().where(offsets.c.group_name == "idle")
        return target.run(lambda e: e.metadata.read(lambda c: c.execute(query).one().committed_at))

    until(lambda: here.committed("idle"))
    first = stored_at()
    for offset in (1, 2):
        source.commit("busy", "orders", {0: offset})
        until(lambda offset=offset: here.committed("busy") == {("orders", 0): offset})
    assert stored_at() == first
    monkeypatch.setattr(group_rows, "_RENEWAL_MS", 0)
    until(lambda: stored_at() > first)


@pytest.mark.parametrize("trial", [1, 4])
def test_the_offsets_of_a_trial_run_hold_the_promotion_up(source, target, here, trial):
    """With them, the real group would repeat records here, or skip some."""
    produce(source.address, source.create("orders"), [b"0", b"1", b"2", b"3"])
    for name in ("app", "moved"):
        source.commit(name, "orders", {0: 0})
    target.mirror(source.address)
    target.reaches("orders", 4)
    until(lambda: here.committed("app") and here.committed("moved"))
    here.commit("moved", "orders", {0: 3})  # It has left the source for good.
    here.commit("app", "orders", {0: trial})
    source.commit("app", "orders", {0: 2})
    target.says("no longer copied", "groups_message")
    if trial < 2:  # That one is behind shows even to a process that did not see it move.
        target.stop_replicas()
        target.add_replica()

    target.change(promote=("orders",))
    target.topic("orders", "Promoting", "group app, whose offsets here are not the source's")
    here.admin.delete_consumer_groups(["app"])["app"].result(DEADLINE)
    target.topic("orders", "Promoted")
    assert [here.committed(name)["orders", 0] for name in ("app", "moved")] == [2, 3]
