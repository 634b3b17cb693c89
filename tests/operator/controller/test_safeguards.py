"""Renames and slips, as the API server takes them and as `kubectl describe` shows them."""

import asyncio

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from lakestream.roles.gc import apply_retention
from tests.support.logs import append
from tests.support.manifests import baseline, catalog, cluster, policy, stream
from tests.support.waiting import eventually


async def warning(world, reason):
    async def posted():
        return [event for event in await world.all("Event") if event["reason"] == reason]

    [event] = await eventually(posted)
    assert (event["type"], event["involvedObject"]["name"]) == ("Warning", "orders")
    return event["message"]


async def test_a_stream_and_its_reference_are_renamed_in_one_commit(world):
    await world.apply(cluster(), catalog(), stream(), policy(enabled=False))
    await world.condition("MaterializationPolicy", "orders")
    await world.apply(baseline())
    await world.apply(stream("sales", topicName="orders"), policy(of="sales", enabled=False))
    await world.delete("Stream", "orders")
    await world.condition("Stream", "sales")
    await world.condition("MaterializationPolicy", "orders")
    await world.delete("MaterializationPolicy", "orders")
    await world.condition("Stream", "sales", reason="OptOutKept")
    known = await world.catalog()
    assert known.resolve(known.topics["orders"]) is None


async def test_a_mistyped_retention_warns_and_a_kafka_client_is_obeyed_at_once(world):
    await world.apply(cluster(), stream())
    await world.condition("Stream", "orders")
    [log_id] = (await world.catalog()).topics["orders"].log_ids
    await append(world.engine, log_id, b"one", b"two")

    async def start():
        await apply_retention(world.engine)
        return (await world.engine.reader.bounds([log_id]))[log_id].start

    await world.apply(stream(retention={"time": "1ms"}))
    assert "deletes 2 of the records" in await warning(world, "DeletionPending")
    await world.condition("Stream", "orders", reason="DeletionPending", saying="deletes 2 of")
    assert await start() == 0

    def alter():
        client = KafkaAdminClient(bootstrap_servers=f"127.0.0.1:{world.kafka_port}")
        client.alter_configs([ConfigResource("topic", "orders", {"retention.bytes": "0"})])
        client.close()

    await asyncio.to_thread(alter)
    assert await start() == 2


async def test_a_pruned_policy_warns(world):
    await world.apply(cluster(), catalog(), stream(), policy(catalogRef="lake"))
    await world.condition("MaterializationPolicy", "orders")
    await world.delete("MaterializationPolicy", "orders")
    assert "table lake.data.orders" in await warning(world, "TableHeld")
