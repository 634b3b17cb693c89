"""Topics, configs and the cluster's description. Changes go to one broker, reads to the other."""

import pytest
from msgspec.structs import replace

from lakestream.api.streams import Owner
from lakestream.api.topics import CONFIGS
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch
from tests.support.brokers import unique
from tests.support.wire import Wire

TOPIC, BROKER = 2, 4
SET, DELETE, APPEND, SUBTRACT = range(4)


def described(wire, name, **fields):
    fields = {"allow_auto_topic_creation": False, **fields}
    return wire.call("Metadata", 12, topics=[{"name": name}], **fields).topics[0]


def create(wire, validate_only=False, **topic):
    topic = {"name": unique(), "num_partitions": 1, "replication_factor": 1, **topic}
    return wire.call("CreateTopics", 7, topics=[topic], validate_only=validate_only).topics[0]


def configs(wire, name, kind=TOPIC, keys=None):
    resource = {"resource_type": kind, "resource_name": name, "configuration_keys": keys}
    (result,) = wire.call("DescribeConfigs", 4, resources=[resource]).results
    assert result.error_code == Code.NONE
    return {entry.name: entry for entry in result.configs}


def overrides(wire, name):
    return {key: each.value for key, each in configs(wire, name).items() if each.config_source == 1}


def amend(wire, name, *changes, kind=TOPIC, **fields):
    entries = [{"config_operation": op, "name": key, "value": value} for op, key, value in changes]
    resource = {"resource_type": kind, "resource_name": name, "configs": entries}
    return wire.call("IncrementalAlterConfigs", 1, resources=[resource], **fields).responses[0]


@pytest.mark.parametrize("factor", [-1, 1, 3, 32767])
def test_any_replication_factor_is_accepted(a, b, factor):
    created = create(a, num_partitions=4, replication_factor=factor)
    seen = described(b, created.name)
    assert (created.error_code, len(seen.partitions), seen.topic_id) == (0, 4, created.topic_id)


def test_replica_assignments_give_the_partition_count(a):
    assignments = [{"partition_index": index, "broker_ids": [7, 8]} for index in (1, 0)]
    created = create(a, num_partitions=-1, replication_factor=-1, assignments=assignments)
    assert created.num_partitions == 2


@pytest.mark.parametrize("validate_only", [False, True])
@pytest.mark.parametrize(
    ("topic", "code", "words"),
    [
        ({"name": "../escape"}, Code.INVALID_TOPIC_EXCEPTION, "not a topic name"),
        ({"name": "x" * 250}, Code.INVALID_TOPIC_EXCEPTION, "1 to 249"),
        ({"num_partitions": 0}, Code.INVALID_PARTITIONS, "from 1 to"),
        ({"num_partitions": 2**31 - 1}, Code.INVALID_PARTITIONS, "from 1 to"),
        ({"replication_factor": 0}, Code.INVALID_REPLICATION_FACTOR, "positive"),
        ({"configs": [{"name": "retension.ms", "value": "1"}]}, Code.INVALID_CONFIG, "retension"),
        ({"configs": [{"name": "segment.ms", "value": "x"}]}, Code.INVALID_CONFIG, "segment.ms"),
        ({"configs": [{"name": "segment.ms", "value": None}]}, Code.INVALID_CONFIG, "segment.ms"),
    ],
)
def test_a_bad_topic_is_refused_with_its_cause(a, b, topic, code, words, validate_only):
    refused = create(a, validate_only, **topic)
    assert refused.error_code == code
    assert words in refused.error_message
    assert described(b, refused.name).partitions == []


def test_validate_only_changes_nothing(a, b, topic):
    checked = create(a, validate_only=True, num_partitions=2)
    assert (checked.error_code, checked.num_partitions) == (Code.NONE, 2)
    assert described(b, checked.name).error_code == Code.UNKNOWN_TOPIC_OR_PARTITION
    assert create(b, validate_only=True, name=topic).error_code == Code.TOPIC_ALREADY_EXISTS
    grow = [{"name": topic, "count": 9, "assignments": None}]
    assert a.call("CreatePartitions", 3, topics=grow, validate_only=True).results[0].error_code == 0
    assert amend(a, topic, (SET, "retention.ms", "5"), validate_only=True).error_code == 0
    assert (len(described(b, topic).partitions), overrides(b, topic)) == (3, {})


def test_each_topic_of_a_request_has_its_own_outcome(a, topic):
    fresh, twice = unique(), unique()
    asked = [
        {"name": name, "num_partitions": 1, "replication_factor": 1}
        for name in (topic, twice, fresh, twice)
    ]
    outcomes = {t.name: t.error_code for t in a.call("CreateTopics", 5, topics=asked).topics}
    assert outcomes == {topic: Code.TOPIC_ALREADY_EXISTS, twice: Code.INVALID_REQUEST, fresh: 0}


def test_partitions_only_grow_and_are_usable_at_once(a, b, topic):
    def grow(count):
        asked = [{"name": topic, "count": count, "assignments": None}]
        return a.call("CreatePartitions", 3, topics=asked).results[0].error_code

    assert len(described(b, topic).partitions) == 3
    assert [grow(2), grow(3), grow(5)] == [Code.INVALID_PARTITIONS, Code.INVALID_PARTITIONS, 0]
    assert b.produce(topic, client_batch([(1, None, b"v", ())]), partition=4).base_offset == 0


def test_every_config_takes_its_own_default(a, b):
    defaults = {name: config.default for name, config in CONFIGS.items()}
    a.create_topic(name := unique(), config=defaults)
    assert overrides(b, name) == defaults


def test_incremental_changes_keep_the_rest(a, b, topic):
    amend(a, topic, (SET, "retention.ms", "5"), (SET, "segment.ms", "6"))
    amend(a, topic, (DELETE, "segment.ms", None), (APPEND, "cleanup.policy", "compact"))
    assert overrides(b, topic) == {"retention.ms": "5", "cleanup.policy": "delete,compact"}
    amend(a, topic, (SUBTRACT, "cleanup.policy", "delete"), (DELETE, "of.another.kafka", None))
    for refused in ((APPEND, "retention.ms", "1"), (SET, "nope", "1"), (SET, "flush.ms", "x")):
        outcome = amend(a, topic, (SET, "retention.bytes", "1"), refused)
        assert outcome.error_code == Code.INVALID_CONFIG
        assert refused[1] in outcome.error_message
    assert overrides(b, topic) == {"retention.ms": "5", "cleanup.policy": "compact"}
    assert list(configs(b, topic, keys=["retention.ms", "nope"])) == ["retention.ms"]


def test_alter_configs_replaces_all_and_takes_effect(a, topic):
    amend(a, topic, (SET, "retention.ms", "5"))
    entries = [{"name": "max.message.bytes", "value": "100"}]
    resource = {"resource_type": TOPIC, "resource_name": topic, "configs": entries}
    assert a.call("AlterConfigs", 2, resources=[resource]).responses[0].error_code == Code.NONE
    assert overrides(a, topic) == {"max.message.bytes": "100"}
    large = client_batch([(1, None, bytes(100), ())])
    assert a.produce(topic, large).error_code == Code.MESSAGE_TOO_LARGE


def test_broker_configs_are_read_only(cluster, a):
    listeners = configs(a, "0", BROKER)["advertised.listeners"]
    assert (listeners.value, listeners.read_only) == (
        f"INTERNAL://{cluster.brokers[0].address}",
        True,
    )
    refused = amend(a, "0", (SET, "num.partitions", "2"), kind=BROKER)
    assert refused.error_code == Code.INVALID_REQUEST


def test_a_topic_that_a_stream_owns_is_not_deleted(cluster, a):
    name = unique()
    cluster.edit(lambda draft: draft.create_topic("shop", name, owner=Owner("orders")))
    (refused,) = a.call("DeleteTopics", 5, topic_names=[name]).responses
    assert refused.error_code == Code.POLICY_VIOLATION
    assert "Stream shop/orders" in refused.error_message
    assert described(a, name).error_code == Code.NONE


def test_delete_records_checks_its_offset(a, topic):
    def delete(offset):
        asked = [{"name": topic, "partitions": [{"partition_index": 0, "offset": offset}]}]
        outcome = a.call("DeleteRecords", 2, topics=asked).topics[0].partitions[0]
        return outcome.error_code, outcome.low_watermark

    a.produce(topic, client_batch([(1, None, b"v", ())] * 5))
    refused = (Code.OFFSET_OUT_OF_RANGE, -1)
    assert [delete(n) for n in (6, -2, 3, 1, -1)] == [refused, refused, (0, 3), (0, 3), (0, 5)]


@pytest.mark.parametrize(
    ("policy", "code", "start"), [("compact", Code.POLICY_VIOLATION, 0), ("compact,delete", 0, 1)]
)
def test_delete_records_needs_delete_in_the_cleanup_policy(a, b, policy, code, start):
    a.create_topic(topic := unique(), config={"cleanup.policy": policy})
    a.produce(topic, client_batch([(1, b"k", b"v", ())]))
    asked = [{"name": topic, "partitions": [{"offset": -1}]}]
    assert b.call("DeleteRecords", 2, topics=asked).topics[0].partitions[0].error_code == code
    assert a.list_offset(topic, -2).offset == start


def test_topics_are_created_on_demand_only_if_both_sides_want_it(cluster, a):
    def auto_create(on):
        cluster.edit(
            lambda draft: draft.set_settings(
                replace(draft.settings, auto_create_topics=on, default_partitions=2)
            )
        )

    name = unique()
    auto_create(False)
    assert described(a, name, allow_auto_topic_creation=True).partitions == []
    auto_create(True)
    assert described(a, name).partitions == []
    assert len(described(a, name, allow_auto_topic_creation=True).partitions) == 2
    invalid = described(a, "a b", allow_auto_topic_creation=True)
    assert invalid.error_code == Code.INVALID_TOPIC_EXCEPTION


def test_both_brokers_give_the_same_picture(cluster, a, b):
    a.create_topic(name := unique(), partitions=64)
    replies = [wire.call("Metadata", 12, topics=[{"name": name}]) for wire in (a, b)]
    assert replies[0] == replies[1]
    addresses = [f"{each.host}:{each.port}" for each in replies[0].brokers]
    assert addresses == [broker.address for broker in cluster.brokers]
    assert {partition.leader_id for partition in replies[0].topics[0].partitions} == {0, 1}
    summary = a.call("DescribeCluster", 1)
    assert (summary.cluster_id, len(summary.brokers)) == (replies[0].cluster_id, 2)


@pytest.mark.parametrize(("zone", "ids"), [("a", {0}), ("b", {1}), ("elsewhere", {0, 1})])
def test_a_client_stays_in_its_zone_if_that_has_brokers(cluster, a, zone, ids):
    a.create_topic(name := unique(), partitions=64)
    with Wire(cluster.brokers[0].address, client_id=f"app,zone_id={zone}") as wire:
        reply = wire.call("Metadata", 12, topics=[{"name": name}])
        assert {each.node_id: each.rack for each in reply.brokers} == {0: "a", 1: "b"}
        assert {partition.leader_id for partition in reply.topics[0].partitions} == ids
        assert wire.call("FindCoordinator", 3, key="group").node_id in ids


def test_a_small_request_cannot_ask_for_the_same_configs_again_and_again(a, topic):
    resource = {"resource_type": TOPIC, "resource_name": topic}
    results = a.call("DescribeConfigs", 4, resources=[resource] * 2).results
    found = [(result.error_code, bool(result.configs)) for result in results]
    assert found == [(Code.NONE, True), (Code.INVALID_REQUEST, False)]
