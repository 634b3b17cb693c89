"""MirrorMaker 2 between Apache Kafka and us, in both directions at once."""

import pytest

from tests.ecosystem.applications.rig import QUIET, Program, Topics, by_key
from tests.support.apache_kafka import ApacheKafka, mirror_maker

pytestmark = pytest.mark.long
TOPIC = 2  # As a type of resource.
CONFIG = {
    "cleanup.policy": "delete",
    "compression.type": "lz4",
    "max.message.bytes": "2000000",
    "retention.ms": "86400000",
    "segment.bytes": "16777216",
}
# This Kafka has one broker, and MirrorMaker's topics ask for two or three.
ONE_REPLICA = (
    *(f"kafka.{store}.storage" for store in ("config", "offset", "status")),
    *("lake->kafka", "lake->kafka.checkpoints.topic", "lake->kafka.heartbeats.topic"),
    "kafka->lake.offset-syncs.topic",
)


def own_config(topics, name):
    with topics.connect() as wire:
        asked = [{"resource_type": TOPIC, "resource_name": name, "configuration_keys": None}]
        [result] = wire.call("DescribeConfigs", 4, resources=asked).results
    return {each.name: each.value for each in result.configs if each.config_source == 1}


def test_topics_are_copied_with_their_configs_and_each_record_once(brokers, tmp_path):
    with ApacheKafka() as server:
        kafka = Topics(server.bootstrap)
        kafka.create("orders", config=CONFIG)
        brokers.create("returns", config=CONFIG)
        properties = {
            "clusters": "kafka,lake",
            "kafka.bootstrap.servers": kafka.bootstrap,
            "lake.bootstrap.servers": brokers.bootstrap,
            "kafka->lake.enabled": "true",
            "lake->kafka.enabled": "true",
            # By default its producer is not idempotent, so any broker's death may double a batch.
            "lake.exactly.once.source.support": "enabled",
            **{f"{prefix}.replication.factor": 1 for prefix in ONE_REPLICA},
        }
        with Program(mirror_maker(properties, tmp_path, QUIET), tmp_path) as mirror:
            with kafka.fed("orders") as orders, brokers.fed("returns") as returns:
                back = [(kafka, "lake.returns")]
                brokers.kill_each(mirror, "kafka.orders", in_transaction=True, beside=back)
            for target, name, sent in ((brokers, "kafka.orders", orders), (*back[0], returns)):
                mirror.wait_for(lambda t=target, n=name, s=sent: set(t.read(n)) >= set(s), name)
                assert by_key(target.read(name)) == by_key(sent)
                assert own_config(target, name) == CONFIG
