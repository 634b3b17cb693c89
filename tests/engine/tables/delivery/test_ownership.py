"""Tables that others have made or changed, in an Iceberg catalog that PyIceberg can also write."""

import pyarrow as pa
import pytest
from pyiceberg.catalog.sql import SqlCatalog

from lakestream.api.policy import MaterializationPolicy
from lakestream.api.streams import Namespace
from tests.support import duck
from tests.support.lake import Lake
from tests.support.stores import Stores

NAME = {"catalogRef": "sql", "tableIdentifier": {"namespace": "sales", "name": "orders"}}


@pytest.fixture
def connection(tmp_path):
    return {"uri": f"sqlite:///{tmp_path}/catalog.db", "warehouse": f"file://{tmp_path}/tables"}


@pytest.fixture
async def outside(iceberg, connection):
    await iceberg.add_catalog("sql", "ICEBERG", {"type": "sql", **connection})
    with SqlCatalog("sql", **connection) as catalog:
        yield catalog


def ids(catalog):
    scan = duck.iceberg_scan(catalog.load_table("sales.orders").metadata_location)
    return [
        id_ for (id_,) in duck.connect().execute(f"SELECT id FROM {scan} ORDER BY 1").fetchall()
    ]


async def test_adopt_existing_keeps_the_rows_and_columns_it_finds(iceberg, outside):
    outside.create_namespace("sales")
    theirs = pa.table({"id": [1], "theirs": ["x"]})
    outside.create_table("sales.orders", theirs.schema).append(theirs)
    await iceberg.declare(**NAME, rebuildToken="never empties what is not ours")
    await iceberg.deliver({"id": 2, "ours": True})
    status = await iceberg.status()
    assert (status.state, "adoptExisting" in status.message) == ("SUSPENDED", True)
    assert ids(outside) == [1]

    await iceberg.set_policy(**NAME, adoptExisting=True, rebuildToken="nor when it is adopted")
    await iceberg.deliver({"id": 3})
    assert ids(outside) == [1, 2, 3]
    names = outside.load_table("sales.orders").schema().column_names
    assert {"theirs", "ours", "__offset"} <= set(names)


async def test_two_clusters_do_not_take_turns_at_a_table(iceberg, outside, connection, tmp_path):
    await iceberg.declare(**NAME, adoptExisting=True)
    await iceberg.deliver({"id": 1})
    async with (
        Stores.embedded(tmp_path / "second").open() as engine,
        Lake.open(engine, iceberg.harness, tmp_path) as second,
    ):
        await second.add_catalog("sql", "ICEBERG", {"type": "sql", **connection})
        await second.declare(**NAME)
        await second.deliver({"id": 2})
        assert "belongs to another cluster" in (await second.status()).message
        await second.set_policy(**NAME, adoptExisting=True)
        await second.deliver()
    await iceberg.deliver({"id": 3})
    assert (await iceberg.status()).state == "SUSPENDED"
    assert ids(outside) == [1, 2]


async def test_a_rolled_back_table_suspends_until_it_is_rebuilt(iceberg, outside):
    await iceberg.declare(**NAME)
    await iceberg.deliver({"id": 1})
    first = outside.load_table("sales.orders").current_snapshot().snapshot_id
    await iceberg.deliver({"id": 2})
    outside.load_table("sales.orders").manage_snapshots().rollback_to_snapshot(first).commit()
    await iceberg.deliver({"id": 3})
    status = await iceberg.status()
    assert (status.state, "rolled back" in status.message) == ("SUSPENDED", True)
    assert ids(outside) == [1]

    await iceberg.set_policy(**NAME, rebuildToken="1")
    await iceberg.deliver()
    assert ids(outside) == [1, 2, 3]


async def test_a_table_registered_again_at_an_older_state_suspends(iceberg, outside):
    await iceberg.declare(**NAME)
    await iceberg.deliver({"id": 1})
    backup = outside.load_table("sales.orders").metadata_location
    await iceberg.deliver({"id": 2})
    outside.drop_table("sales.orders")
    outside.register_table("sales.orders", backup)
    await iceberg.deliver({"id": 3})
    assert "partition 0 went from offset 2 to 1" in (await iceberg.status()).message
    assert ids(outside) == [1]


async def test_a_table_restored_to_before_its_rebuild_is_not_emptied_again(iceberg, outside):
    await iceberg.declare(**NAME, rebuildToken="1")
    await iceberg.deliver({"id": 1})
    backup = outside.load_table("sales.orders").metadata_location
    latest = {"startPosition": "LATEST"}
    await iceberg.set_policy(**NAME, rebuildToken="2", framework=latest)
    await iceberg.deliver()
    await iceberg.deliver({"id": 2})
    outside.drop_table("sales.orders")
    outside.register_table("sales.orders", backup)
    await iceberg.deliver({"id": 3})
    assert ids(outside) == [1]
    assert (await iceberg.status()).state == "SUSPENDED"

    await iceberg.set_policy(**NAME, rebuildToken="1", framework=latest)
    await iceberg.deliver()
    assert ids(outside) == [1, 2, 3]


async def test_a_token_that_shows_when_another_is_removed_rebuilds_nothing(iceberg):
    async def set_baseline(token, **fields):
        policy = MaterializationPolicy("lake", rebuild_token=token, **fields)
        namespace = Namespace(iceberg.namespace, materialization=policy)
        await iceberg.engine.catalog.edit(lambda draft: draft.put_namespace(namespace))

    await set_baseline("all")
    await iceberg.declare(rebuildToken="own")
    await iceberg.deliver({"id": 1}, b"bad")
    await iceberg.engine.logs.trim(iceberg.stream().log_ids[0], 2)
    await iceberg.update(policy=None)
    await iceberg.deliver({"id": 2})
    assert await iceberg.column("id") == [1, 2]

    await iceberg.drop()
    await iceberg.declare()
    await iceberg.deliver({"id": 3}, b"worse")
    assert sorted(await iceberg.column("id")) == [1, 2, 3]
    assert sorted(await iceberg.letters("payload")) == [b"bad", b"worse"]

    await set_baseline("all, again")
    await iceberg.deliver()
    assert "rows of an earlier topic" in (await iceberg.status()).message
    assert sorted(await iceberg.column("id")) == [1, 2, 3]
    await set_baseline("all, again", allow_row_loss="all, again")
    await iceberg.deliver()
    assert await iceberg.column("id") == [3]


async def test_going_back_to_a_former_token_rebuilds_nothing(iceberg):
    await iceberg.declare(rebuildToken="1")
    await iceberg.deliver({"id": 1})
    await iceberg.set_policy(rebuildToken="2")
    await iceberg.deliver(b"bad")
    await iceberg.engine.logs.trim(iceberg.stream().log_ids[0], 2)
    for id_, token in ((2, "1"), (3, "2")):
        await iceberg.set_policy(rebuildToken=token)
        await iceberg.deliver({"id": id_}, b"worse")
    assert await iceberg.column("id") == [1, 2, 3]
    assert await iceberg.letters("payload") == [b"bad", b"worse", b"worse"]


async def test_a_live_table_is_not_adopted_through_a_second_catalog(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"id": 1})
    await iceberg.add_catalog("twin", "ICEBERG")
    name = {"namespace": iceberg.namespace, "name": "orders"}
    await iceberg.declare("rival", catalogRef="twin", tableIdentifier=name, adoptExisting=True)
    await iceberg.deliver({"id": 99}, topic="rival")
    await iceberg.deliver({"id": 2})
    assert await iceberg.column("id") == [1, 2]
    assert "belongs to the stream" in (await iceberg.status("rival")).message
