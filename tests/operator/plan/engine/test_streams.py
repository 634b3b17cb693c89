"""Streams against a real engine: ownership, drift, conflicts and deletion."""

import json

import pytest

from lakestream.admin import declared_schemas
from lakestream.api.logs import LogState
from lakestream.api.streams import LOGICAL_NAME, SchemaType
from lakestream.registry import sql as subjects
from lakestream_operator.plan.conditions import Health
from lakestream_operator.plan.engine import convert
from lakestream_operator.resources.stream import StreamStatus
from tests.support.manifests import HOME, baseline, catalog, cluster, policy, stream, user
from tests.support.waiting import eventually

GRANT = [{"namespace": "bank", "operations": ["Read"]}]


def through_kafka(operator, **fields):
    return operator.engine.catalog.edit(
        lambda draft: draft.update_stream(draft.topics["orders"], **fields)
    )


def avro(**fields):
    fields = [{"name": name, "type": kind} for name, kind in fields.items()]
    definition = json.dumps({"type": "record", "name": "Order", "fields": fields})
    return {"type": "AVRO", "definition": definition}


async def test_a_stream_becomes_a_topic_with_all_that_it_declares(operator):
    orders = stream(
        namespace="shop",
        topicName="Orders_v2",
        partitions=6,
        profile="LowLatency",
        retention={"time": "1h30m", "size": "1Gi"},
        config={"max.message.bytes": 2000, "unclean.leader.election.enable": False},
        grants=GRANT,
        properties={"team": "checkout"},
        schema={"type": "JSON"},
    )
    await operator.apply(orders)
    topic = operator.topic("Orders_v2")
    assert (topic.namespace, len(topic.log_ids), topic.schema.type) == ("shop", 6, "JSON")
    assert topic.config == {
        "lakestream.profile": "LowLatency",
        "retention.ms": "5400000",
        "retention.bytes": "1073741824",
        "max.message.bytes": "2000",
        "unclean.leader.election.enable": "false",
    }
    assert topic.grants == {"bank": ("Read",)}
    assert topic.properties == {"team": "checkout", LOGICAL_NAME: "Orders_v2"}
    assert operator.condition(orders).health is Health.READY
    assert operator.condition(orders).details == {
        "topicName": "Orders_v2",
        "topicId": topic.id,
        "partitions": 6,
        "records": {"appended": 0, "compacted": 0},
    }


async def test_nothing_is_written_when_nothing_changed(operator):
    operator.secrets[HOME, "app-lakestream"] = {"password": b"secret"}
    everything = [catalog(), baseline(), stream(retention={"time": "1d"}), policy(), user()]
    await operator.apply(*everything)
    version = operator.catalog.version
    for _ in range(2):
        await operator.apply(*everything)
        assert operator.reasons(*everything) == ["Applied"] * 5
        operator.restart()
    assert (await operator.engine.catalog.refresh()).version == version
    status = StreamStatus.model_validate(operator.condition(stream()).details)
    assert (status.materialization.state, status.materialization.table) == (
        "PENDING",
        "lake.data.orders",
    )


async def test_one_edit_among_many_is_all_that_is_worked_out_and_sent(operator, monkeypatch):
    await operator.apply(catalog(), baseline(), *(stream(f"s{n}") for n in range(2500)))
    assert len(operator.catalog.topics) == 2500
    declare, apply, worked_out, traffic = convert.declared_stream, operator.api.apply, set(), []

    async def watched(changes, known):
        update = await apply(changes, known)
        traffic.append((len(changes), len(update.streams), len(update.progress)))
        return update

    monkeypatch.setattr(operator.api, "apply", watched)
    monkeypatch.setattr(convert, "declared_stream", lambda r: worked_out.add(r.topic) or declare(r))
    await operator.apply(stream("s7", partitions=2))
    assert (worked_out, traffic) == ({"s7"}, [(1, 1, 1)])
    await operator.apply(stream("new", "shop"), baseline(namespace="shop"))
    assert worked_out == {"s7", "new"}
    assert len(operator.plan.conditions) == 2505


async def test_adoption_leaves_undeclared_settings_alone(operator):
    config = {"retention.ms": "-1", "cleanup.policy": "compact"}
    await operator.engine.catalog.edit(lambda draft: draft.create_topic(HOME, "orders", 4, config))
    before = operator.topic()
    await operator.apply(stream(config={"cleanup.policy": "delete"}))
    assert (operator.topic().id, operator.topic().log_ids) == (before.id, before.log_ids)
    assert operator.topic().config == {"retention.ms": "-1", "cleanup.policy": "delete"}


async def test_removing_a_declared_setting_restores_its_default(operator):
    declared = {"grants": GRANT, "properties": {"a": "b"}, "schema": {"type": "JSON"}}
    await operator.apply(stream(retention={"time": "1d"}, **declared))
    await through_kafka(operator, config=operator.topic().config | {"segment.ms": "5"})
    operator.restart()
    await operator.apply(stream())
    topic = operator.topic()
    assert (topic.config, topic.grants) == ({"segment.ms": "5"}, {})
    assert (topic.schema.type, list(topic.properties)) == (SchemaType.REGISTRY, [LOGICAL_NAME])


async def test_drift_through_kafka_is_undone(operator):
    await operator.apply(stream(retention={"time": "1s"}, partitions=2))
    await through_kafka(operator, config={"retention.ms": "5", "segment.ms": "5"})
    await operator.apply()
    assert operator.topic().config == {"retention.ms": "1000", "segment.ms": "5"}
    first = operator.topic()
    await operator.engine.catalog.edit(lambda d: d.drop_stream(HOME, first.name, purge=True))
    await operator.apply()
    assert operator.topic().id != first.id
    assert len(operator.topic().log_ids) == 2


async def test_an_edit_planned_on_a_stale_report_undoes_nobody_elses(operator):
    await operator.apply(stream())
    await through_kafka(operator, config={"segment.ms": "5"})
    await operator.apply(stream(profile="LowLatency"), refresh=False)
    assert operator.topic().config == {"segment.ms": "5", "lakestream.profile": "LowLatency"}
    assert operator.reasons(stream()) == ["Applied"]


async def test_partitions_only_grow(operator):
    await operator.apply(stream(partitions=2))
    await through_kafka(operator, partitions=5)
    await operator.apply()
    assert operator.condition(stream()).message == (
        "spec.partitions: topic orders has 5 partitions, and they only grow"
    )
    await operator.apply(stream(partitions=7))
    assert (operator.reasons(stream()), len(operator.topic().log_ids)) == (["Applied"], 7)


@pytest.mark.parametrize(
    "edit", [{"config": {"retention.sm": 1}}, {"partitions": "many"}, {"suspend": True}]
)
async def test_a_bad_or_suspended_stream_keeps_its_state_and_delays_no_other(operator, edit):
    await operator.apply(stream(retention={"time": "unlimited"}, grants=GRANT))
    before = operator.topic()
    await operator.apply(stream(**edit), stream("other"), stream("rival", topicName="orders"))
    assert operator.topic() == before
    assert operator.reasons(stream("other"), stream("rival")) == ["Applied", "TopicConflict"]
    reasons = [v.reason for key, v in operator.plan.conditions.items() if key.name == "orders"]
    assert reasons == ([] if "suspend" in edit else ["InvalidSpec"])


async def test_retain_keeps_data_and_settings_and_a_new_stream_adopts_them(operator):
    orders = stream(retention={"time": "unlimited"}, grants=GRANT, schema={"type": "JSON"})
    await operator.apply(orders)
    before = operator.topic()
    assert not operator.holds_finalizer(orders)
    await operator.remove(orders)
    assert (operator.topic().owner, operator.topic().grants) == (None, {})
    await operator.apply(stream())
    topic = operator.topic()
    assert (topic.id, topic.config, topic.schema) == (before.id, before.config, before.schema)


async def test_a_stream_recreated_while_the_operator_was_down_resets_nothing(operator):
    await operator.apply(stream(retention={"time": "unlimited"}))
    await operator.apply(stream(metadata={"uid": "restored"}))
    assert operator.topic().config == {"retention.ms": "-1"}


async def test_delete_erases_the_topic_and_then_lets_the_resource_go(operator):
    orders = stream(deletionPolicy="Delete")
    await operator.apply(orders)
    assert operator.holds_finalizer(orders)
    log_ids = operator.topic().log_ids
    await operator.delete(orders)
    assert (operator.topic(), operator.holds_finalizer(orders)) == (None, False)
    bounds = await operator.engine.reader.bounds(log_ids)
    assert all(log.state is LogState.PURGED for log in bounds.values())


async def test_a_missing_resource_never_deletes(operator):
    await operator.apply(stream(deletionPolicy="Delete"))
    await operator.remove(stream())
    assert operator.topic()


@pytest.mark.parametrize("state", [{}, {"suspend": True}, {"partitions": "many"}])
async def test_delete_spares_a_topic_that_another_stream_claims(operator, state):
    first = stream(deletionPolicy="Delete")
    await operator.apply(first, stream("heir", topicName="orders", **state))
    before = operator.topic().id
    await operator.delete(first)
    assert (operator.topic().id, operator.holds_finalizer(first)) == (before, False)
    await operator.apply(stream("heir", topicName="orders"))
    assert (operator.topic().id, operator.topic().owner.name) == (before, "heir")


async def test_only_an_active_owner_can_delete(operator):
    rival = stream("rival", topicName="orders", deletionPolicy="Delete")
    foreign = stream(namespace="shop", deletionPolicy="Delete")
    await operator.apply(stream(deletionPolicy="Delete"), rival, foreign)
    before = operator.topic().id
    for body in (rival, foreign, stream(deletionPolicy="Delete", suspend=True)):
        await operator.delete(body)
        assert (operator.topic().id, operator.holds_finalizer(body)) == (before, False)


async def test_the_incumbent_wins_then_the_older_then_the_lower_uid(operator):
    def claim(name, created, uid):
        return stream(name, metadata={"creationTimestamp": created, "uid": uid}, topicName="t")

    claims = [claim("a", "2", "1"), claim("b", "1", "3"), claim("c", "1", "2")]
    await operator.apply(*claims)
    assert operator.reasons(*claims) == ["TopicConflict", "TopicConflict", "Applied"]
    operator.restart()
    await operator.apply(older := claim("d", "0", "0"))
    assert "topic t belongs to Stream c" in operator.condition(older).message
    await operator.remove(claims[2])
    assert operator.topic("t").owner.name == "d"


async def test_a_stream_never_adopts_another_namespaces_topic(operator):
    await operator.apply(theirs := stream(namespace="bank"))
    await operator.remove(theirs)
    await operator.apply(mine := stream(namespace="shop", partitions=3))
    condition = operator.condition(mine)
    assert (condition.reason, condition.details, "bank" in condition.message) == (
        "TopicConflict",
        {},
        False,
    )
    assert (operator.topic().namespace, len(operator.topic().log_ids)) == ("bank", 1)


async def test_withdrawing_a_namespace_stops_its_resources_and_keeps_its_data(operator):
    operator.secrets["shop", "app-lakestream"] = {"password": b"secret"}
    default = {"defaultMaterialization": {"catalogRef": "lake"}}
    orders = stream(namespace="shop", deletionPolicy="Delete", retention={"time": "unlimited"})
    tenant = [orders, policy(namespace="shop"), user(namespace="shop")]
    await operator.apply(cluster(allowedNamespaces=["shop"], **default), catalog(), *tenant)
    before = operator.topic()
    await operator.apply(cluster(**default), user(namespace="shop", suspend=True))
    assert operator.reasons(*tenant) == ["NamespaceNotAllowed"] * 3
    assert (operator.table(), operator.catalog.users) == (None, {})
    assert (operator.topic().id, operator.topic().config) == (before.id, before.config)
    assert not operator.holds_finalizer(orders)
    await operator.apply(cluster(allowedNamespaces=["*"], **default), *tenant)
    assert operator.reasons(*tenant) == ["Applied"] * 3
    assert (operator.topic().id, operator.table()) == (before.id, "lake.shop.orders")


async def test_an_inline_schema_is_registered_and_an_incompatible_edit_is_refused(operator):
    async def settles_on(body, reason):
        await operator.apply(body)
        return operator.reasons(body) == [reason]

    first = stream(schema=avro(id="long"))
    await eventually(lambda: settles_on(first, "Applied"))
    await eventually(lambda: settles_on(stream(schema=avro(id="string")), "SchemaRefused"))
    condition = operator.condition(first)
    assert (condition.health, condition.message.split(":")[0]) == (
        Health.STALLED,
        "spec.schema.definition",
    )
    assert operator.topic().schema.definition == first["spec"]["schema"]["definition"]
    await eventually(lambda: settles_on(stream(schema=avro(id="double")), "Applied"))


async def test_a_declared_schema_that_was_deleted_from_the_registry_comes_back(
    operator, monkeypatch
):
    async def registered(topic):
        await operator.apply()
        subject = await metadata.read(subjects.subject, f"{topic}-value")
        return subject and subject.visible() and subject

    monkeypatch.setattr(declared_schemas, "_AUDIT_PAUSE", 0)
    monkeypatch.setattr(declared_schemas, "_AUDIT_SIZE", 1)
    metadata, names = operator.engine.metadata, ("a", "b", "c")
    operator.put(*(stream(name, schema=avro(id="long")) for name in names))
    for name in names:
        subject = await eventually(lambda name=name: registered(name))
        numbers = [version.number for version in subject.visible()]
        await metadata.write(subjects.delete_versions, subject, numbers, False, watermark=False)
    for name in names:
        await eventually(lambda name=name: registered(name))
