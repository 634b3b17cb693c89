"""Debezium on MongoDB, with the settings in docs/guides/debezium.md, into Iceberg tables."""

import asyncio
from datetime import datetime
from decimal import Decimal

import pytest

from tests.support.connect import ConnectWorker
from tests.support.debezium_guide import Follower, guide_settings, new_name
from tests.support.mongodb_source import IDS, VALUES, Collection, MongoDb, every_value

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def server():
    with MongoDb() as running:
        yield running


@pytest.fixture(scope="module")
def worker(broker):
    with ConnectWorker(broker.address, connector="mongodb") as running:
        yield running


@pytest.fixture
def collection(server):
    return Collection(server, new_name())


@pytest.fixture
def follow(lake, server, worker, collection):
    """Starts a connector for `collection`, which takes a snapshot of it."""
    name = new_name()

    async def start(partitions=1, settings=None, **policy):
        follower = await Follower(lake, worker, collection, name).declare(partitions, **policy)
        own = {
            "topic.prefix": name,
            "collection.include.list": f"shop.{collection.name}",
            "mongodb.connection.string": server.url,
        }
        config = guide_settings("mongodb") | own | (settings or {})
        await asyncio.to_thread(worker.run_connector, name, config)
        await follower.catches_up()
        return follower

    yield start
    worker.rest("DELETE", f"/connectors/{name}")


@pytest.mark.parametrize(("partitions", "batch"), [(1, None), (3, 1)])
async def test_every_type_in_a_snapshot_and_in_each_kind_of_change(
    follow, collection, partitions, batch
):
    collection.insert(*every_value(0))
    follower = await follow(partitions, framework={"commit": {"batchSize": batch}})
    collection.insert(*every_value(100))
    await follower.catches_up()
    (row,) = (row for row in await follower.rows() if row["_id"] == 100)
    types = {"date": datetime, "decimal": Decimal, "binary": bytes, "double": float, "long": int}
    assert {name: type(row[name]) for name in types} == types

    collection.update({"_id": {"$lt": 5}}, {"$set": {"added": 1}, "$unset": {"string": 1}})
    collection.update({"_id": 2}, {"$push": {"array": 3}})
    collection.update({"_id": 101}, {"replaced": True})
    await follower.catches_up()
    collection.update({}, {"$set": {"added": 2}})
    collection.delete({"_id": {"$mod": [3, 0]}})
    await follower.catches_up()
    collection.delete({})
    await follower.catches_up()


@pytest.mark.parametrize("batch", [None, 1])
async def test_an_id_of_every_type(follow, collection, batch):
    documents = [{"_id": id_, "n": n} for n, id_ in enumerate(IDS)]
    collection.insert(*documents)
    follower = await follow(3, framework={"commit": {"batchSize": batch}})
    collection.update({}, {"$set": {"v": 1}})
    await follower.catches_up()
    for half in 0, 1:
        collection.delete({"n": {"$mod": [2, half]}})
        await follower.catches_up()
    collection.insert(*documents)
    await follower.catches_up()


@pytest.mark.parametrize("first", ["date", "decimal", "binary", "int", "double", "string", "regex"])
async def test_a_field_takes_every_other_type(follow, collection, first):
    collection.insert({"_id": 0, "v": VALUES[first][0]})
    follower = await follow()
    values = [value for values in VALUES.values() for value in values]
    collection.insert(*({"_id": n, "v": value} for n, value in enumerate(values, 1)))
    await follower.catches_up()


@pytest.mark.parametrize(
    "settings",
    [
        {"capture.mode": "change_streams_update_full_with_pre_image"},
        {"key.converter.schemas.enable": "false", "value.converter.schemas.enable": "false"},
    ],
    ids=["pre-images", "no-wrapper"],
)
async def test_other_forms_of_the_events(follow, collection, settings):
    collection.run("create", changeStreamPreAndPostImages={"enabled": True})
    collection.insert(*every_value(0))
    follower = await follow(settings=settings)
    collection.update({}, {"$set": {"added": 1}})
    collection.delete({"_id": {"$mod": [3, 0]}})
    await follower.catches_up()


async def test_a_dropped_collection_keeps_its_rows(follow, collection):
    collection.insert({"_id": 1})
    follower = await follow()
    collection.run("drop")
    collection.insert({"_id": 2})
    await follower.has([(1,), (2,)], "_id")
