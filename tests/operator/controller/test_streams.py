"""Streams, catalogs and policies: order, deletion, conflicts and tenancy."""

import asyncio

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from lakestream_operator.controller.status_writer import FINALIZER
from tests.support.manifests import HOME, baseline, catalog, cluster, policy, stream
from tests.support.waiting import eventually


async def topic_id(world, name="orders", namespace=HOME):
    return (await world.condition("Stream", name, namespace))["status"]["topicId"]


async def topics(world):
    return {name: known.id for name, known in (await world.catalog()).topics.items()}


async def test_resources_converge_in_the_worst_order_and_each_wait_names_what_is_missing(world):
    await world.apply(policy(catalogRef="lake"))
    waits = ("MaterializationPolicy", "orders")
    await world.condition(*waits, reason="ClusterNotFound", saying="data/demo")
    await world.apply(cluster())
    await world.condition(*waits, reason="StreamNotFound", saying="data/orders")
    await world.apply(stream(partitions=3))
    await world.condition(*waits, reason="CatalogNotFound", saying="lake")
    await world.apply(catalog())
    await world.condition(*waits)
    assert (await world.condition("Stream", "orders"))["status"]["partitions"] == 3
    known = await world.catalog()
    assert known.resolve(known.topics["orders"]).full_name == "lake.data.orders"

    await world.delete(*waits)
    await world.delete("TableCatalog", "lake")

    async def withdrawn():
        known = await world.catalog()
        return not known.table_catalogs and known.resolve(known.topics["orders"]) is None

    await eventually(withdrawn)


async def test_deleting_a_stream_keeps_its_topic_by_default_and_recreating_it_adopts(world):
    await world.apply(cluster(), stream(topicName="My_Topic.v2"))
    first = await topic_id(world)
    assert "finalizers" not in (await world.get("Stream", "orders"))["metadata"]
    await world.delete("Stream", "orders")
    await world.passes()
    assert await topics(world) == {"My_Topic.v2": first}
    await world.apply(stream("renamed", topicName="My_Topic.v2"))
    assert await topic_id(world, "renamed") == first


async def test_resources_that_vanished_while_the_operator_was_down_delete_nothing(world):
    await world.apply(cluster(), stream(deletionPolicy="Delete"))
    first = await topic_id(world)
    await world.stop_operator()
    await world.clear([HOME], ["Stream"])
    world.start_operator()
    await world.passes()
    assert await topics(world) == {"orders": first}
    await world.apply(stream(deletionPolicy="Delete"))
    assert await topic_id(world) == first


async def test_delete_erases_the_topic_and_going_back_to_retain_drops_the_finalizer(world):
    await world.apply(cluster(), *(stream(name, deletionPolicy="Delete") for name in "ab"))
    for name in "ab":
        assert (await world.condition("Stream", name))["metadata"]["finalizers"] == [FINALIZER]
    await world.apply(stream("b", deletionPolicy="Retain"))
    assert "finalizers" not in (await world.condition("Stream", "b"))["metadata"]
    for name in "ab":
        await world.delete("Stream", name)
        await world.gone("Stream", name)
    assert list(await topics(world)) == ["b"]


async def test_a_finalizer_waits_for_a_cluster_that_is_down_but_not_for_one_that_is_gone(world):
    tenant = stream(namespace="shop", deletionPolicy="Delete", metadata={"finalizers": ["a.io/b"]})
    await world.apply(cluster(allowedNamespaces=["shop"]), tenant)
    first = await topic_id(world, namespace="shop")
    await world.edit("LakestreamCluster", "demo", {"spec": {"broker": {"replicas": 0}}})

    async def stopped():
        # The status from before the brokers first came up has no ready replica either.
        scaled = await world.condition("LakestreamCluster", "demo", reason="ScaledToZero")
        return scaled["status"]["readyReplicas"] == 0

    async def finalizers():
        return (await world.get("Stream", "orders", "shop"))["metadata"]["finalizers"]

    async def released():
        return await finalizers() == ["a.io/b"]

    await eventually(stopped)
    await world.delete("Stream", "orders", "shop")
    await world.passes()
    assert await finalizers() == ["a.io/b", FINALIZER]
    await world.delete("LakestreamCluster", "demo")
    await eventually(released)
    assert await topics(world) == {"orders": first}


async def test_the_incumbent_keeps_a_topic_and_a_handover_does_not_erase_it(world):
    await world.apply(cluster(), stream("old", topicName="orders", deletionPolicy="Delete"))
    first = await topic_id(world, "old")
    await world.apply(stream("new", topicName="orders", partitions=2))
    await world.condition("Stream", "new", reason="TopicConflict", saying="Stream old")
    await world.delete("Stream", "old")
    await world.gone("Stream", "old")
    assert await topic_id(world, "new") == first


async def test_claims_of_the_same_moment_have_one_winner_under_every_leader(idle_world):
    world = idle_world
    claims = [stream(f"claim-{n}", topicName="orders") for n in range(5)]
    await asyncio.gather(*map(world.apply, (cluster(), *claims)))
    stored = [body["metadata"] for body in await world.all("Stream")]
    winner, *losers = (
        each["name"] for each in sorted(stored, key=lambda m: (m["creationTimestamp"], m["uid"]))
    )
    for _ in range(2):
        world.start_operator()
        await world.condition("Stream", winner)
        await world.passes()
        for loser in losers:
            await world.condition("Stream", loser, reason="TopicConflict", saying=winner)
        await world.stop_operator()


async def test_a_stream_reaches_only_the_cluster_that_it_names(world):
    elsewhere = stream(
        "other", topicName="orders", deletionPolicy="Delete", clusterRef={"name": "b"}
    )
    await world.apply(cluster(), stream(), elsewhere)
    first = await topic_id(world)
    await world.condition("Stream", "other", reason="ClusterNotFound", saying="data/b")
    await world.delete("Stream", "other")
    await world.gone("Stream", "other")
    await world.passes()
    assert await topics(world) == {"orders": first}


async def test_a_setting_changed_through_kafka_comes_back_and_an_undeclared_one_stays(world):
    await world.apply(cluster(), stream(retention={"time": "1h"}))
    await topic_id(world)

    def alter():
        admin = KafkaAdminClient(bootstrap_servers=f"127.0.0.1:{world.kafka_port}")
        changes = {"retention.ms": "1000", "max.message.bytes": "5000"}
        admin.alter_configs([ConfigResource("TOPIC", "orders", changes)])
        admin.close()

    async def restored():
        config = (await world.catalog()).topics["orders"].config
        assert config == {"retention.ms": "3600000", "max.message.bytes": "5000"}
        return True

    await asyncio.to_thread(alter)
    await eventually(restored)


async def test_a_tenant_needs_the_clusters_consent_and_keeps_its_data_when_that_ends(world):
    await world.apply(cluster(), catalog(), stream(namespace="shop"), baseline(namespace="shop"))
    await world.condition("Stream", "orders", "shop", reason="NamespaceNotAllowed")
    await world.cluster_ready()
    assert not await topics(world)

    await world.apply(cluster(allowedNamespaces=["*"]))
    first = await topic_id(world, namespace="shop")
    await world.condition("MaterializationPolicy", "tables", "shop")
    await world.apply(stream(namespace="finance"))
    await world.condition("Stream", "orders", "finance", reason="TopicConflict")

    await world.apply(cluster(allowedNamespaces=["finance"]))
    await world.condition("MaterializationPolicy", "tables", "shop", reason="NamespaceNotAllowed")
    known = await world.catalog()
    assert known.topics["orders"].id == first
    assert known.resolve(known.topics["orders"]) is None


async def test_catalog_access_overrides_tables_and_baselines_are_guarded(world):
    def to_table(name, space, **more):
        return policy(name, "shop", tableIdentifier={"namespace": space, "name": "t"}, **more)

    tenant = [stream(name, "shop") for name in "abcd"]
    await world.apply(cluster(allowedNamespaces=["shop"]), catalog(), *tenant)
    await world.apply(baseline(namespace="shop"), to_table("a", "shop"))
    for name in ("tables", "a"):
        await world.condition("MaterializationPolicy", name, "shop")
    refused = {
        "TableConflict": to_table("b", "shop"),
        "AccessDenied": to_table("c", "finance"),
        "OverrideNotAllowed": policy("d", "shop", connectionOverrides={"warehouse": "x"}),
        "PolicyConflict": baseline("second", "shop"),
    }
    await world.apply(*refused.values())
    for reason, body in refused.items():
        name = body["metadata"]["name"]
        await world.condition("MaterializationPolicy", name, "shop", reason=reason)
    await world.apply(
        catalog(access=[{"namespace": "shop", "tableNamespaces": ["shop", "finance"]}])
    )
    await world.condition("MaterializationPolicy", "c", "shop")


async def test_a_bad_stream_says_why_and_delays_no_other(world):
    good = [stream(f"good-{n}") for n in range(50)]
    await world.apply(cluster(), stream("bad", config={"retention.mss": "1"}), *good)
    await world.condition("Stream", "bad", reason="InvalidSpec", saying="retention.mss")
    for body in good:
        await world.condition("Stream", body["metadata"]["name"])
    assert len(await topics(world)) == 50


async def test_a_suspended_stream_is_left_alone(world):
    await world.apply(cluster(), stream())
    await topic_id(world)
    await world.apply(stream(partitions=5, suspend=True))
    await world.passes()
    assert len((await world.catalog()).topics["orders"].log_ids) == 1
    await world.apply(stream(partitions=5))
    assert (await world.condition("Stream", "orders"))["status"]["partitions"] == 5
