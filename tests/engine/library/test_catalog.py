import asyncio
import dataclasses

import pytest

import lakestream
from lakestream import (
    AlreadyExists,
    Closed,
    InvalidArgument,
    MaterializationPolicy,
    MaterializationState,
    NamespaceNotEmpty,
    NoSuchNamespace,
    NoSuchStream,
    PartitionLifecycleFenced,
    Record,
    SchemaType,
    StreamIdentifier,
    StreamPermanentlyDeleted,
    StreamSchema,
    TableCatalog,
)
from lakestream.api.policy import ColumnHint, TableIdentifier, TableNaming
from tests.support.lifecycle import objects_after_gc, offsets
from tests.support.logs import STANDARD
from tests.support.waiting import eventually


async def test_namespaces_and_their_properties(catalog, elsewhere):
    await catalog.create_namespace("bank's é", {"team": "a", "tier": "1"})
    with pytest.raises(AlreadyExists):
        await elsewhere.create_namespace("bank's é")
    await catalog.set_namespace_properties("bank's é", {"tier": "2", "zone": "x"})
    await catalog.remove_namespace_properties("bank's é", ["team", "absent"])
    loaded = await elsewhere.load_namespace_metadata("bank's é")
    assert loaded.properties == {"tier": "2", "zone": "x"}
    assert await elsewhere.list_namespaces() == ["bank's é", "shop"]

    await catalog.create_stream("shop/orders")
    with pytest.raises(NamespaceNotEmpty):
        await catalog.drop_namespace("shop")
    assert [await catalog.drop_namespace("bank's é") for _ in range(2)] == [True, False]
    assert not await elsewhere.namespace_exists("bank's é")
    for call in (
        catalog.load_namespace_metadata("gone"),
        catalog.set_namespace_properties("gone", {}),
        catalog.list_streams("gone"),
        catalog.create_stream("gone/orders"),
    ):
        with pytest.raises(NoSuchNamespace):
            await call


async def test_a_stream_is_created_once_and_loads_anywhere(catalog, elsewhere):
    fields = {
        "config": {"retention.ms": "5000"},
        "schema": StreamSchema(SchemaType.JSON),
        "properties": {"team": "a"},
    }
    results = await asyncio.gather(
        *(c.create_stream("shop/orders", partitions=3, **fields) for c in (catalog, elsewhere)),
        return_exceptions=True,
    )
    [created] = [result for result in results if not isinstance(result, AlreadyExists)]
    assert {name: getattr(created, name) for name in fields} == fields
    assert (created.topic, created.layout.log_count) == ("orders", 3)
    identifier = StreamIdentifier("shop", "orders")
    assert await elsewhere.load_stream(identifier) == await catalog.load_topic("orders") == created
    assert await catalog.list_streams("shop") == [identifier]
    assert await catalog.stream_exists(identifier)
    assert not await catalog.stream_exists("shop/other")
    for call in (catalog.load_stream, catalog.open_log, catalog.open_writer, catalog.load_topic):
        with pytest.raises(NoSuchStream):
            await call("shop/other")


async def test_values_are_snapshots(catalog):
    properties = {"team": "a"}
    stream = await catalog.create_stream("shop/orders", properties=properties)
    properties["team"] = "b"
    with pytest.raises(TypeError):
        stream.properties["team"] = "c"
    with pytest.raises(dataclasses.FrozenInstanceError):
        stream.topic = "other"
    (await catalog.load_namespace_metadata("shop")).properties["team"] = "d"
    assert (await catalog.load_stream("shop/orders")).properties == {"team": "a"}
    assert (await catalog.load_namespace_metadata("shop")).properties == {}


async def test_bad_arguments_are_named_and_store_nothing(catalog, elsewhere):
    secret = MaterializationPolicy(connection_overrides={"password": "hunter2"})
    for arguments, cause in [
        ({"partitions": 0}, "partitions"),
        ({"partitions": 10**6}, "partitions"),
        ({"config": {"retention.sm": "1"}}, "did you mean retention.ms"),
        ({"config": {"retention.ms": 1}}, "config"),
        ({"properties": {"count": 1}}, "properties"),
        ({"properties": {1: "count"}}, "properties"),
        ({"properties": {"raw": b"x"}}, "properties"),
        ({"properties": {"half": "\ud800"}}, "surrogate"),
        ({"schema": StreamSchema("XML")}, "XML"),
        ({"materialization": MaterializationPolicy(enabled="yes")}, "enabled"),
        ({"materialization": MaterializationPolicy(columns=(ColumnHint("a", "x"),))}, "not a type"),
        ({"materialization": MaterializationPolicy(default_schema_type="JSON")}, "for a baseline"),
        ({"materialization": secret}, "secret"),
    ]:
        with pytest.raises(InvalidArgument, match=cause) as refused:
            await catalog.create_stream("shop/orders", **arguments)
        assert "hunter2" not in str(refused.value)
    for name in ("orders", "shop/", "shop/a/b", "shop/a\0b", "shop/" + "x" * 256):
        with pytest.raises(InvalidArgument):
            await catalog.create_stream(name)
    with pytest.raises(InvalidArgument):
        await catalog.set_namespace_properties("shop", {"count": 1})
    assert await elsewhere.list_streams("shop") == []


async def test_partitions_only_grow_and_open_handles_follow(catalog, elsewhere):
    before = (await catalog.create_stream("shop/orders", partitions=2)).layout
    writer, reader = (
        await catalog.open_writer("shop/orders"),
        await catalog.open_reader("shop/orders"),
    )
    grown = await elsewhere.increase_partitions("shop/orders", 4)
    assert await elsewhere.increase_partitions("shop/orders", 4) == grown
    assert (grown.layout.log_ids[:2], len(set(grown.layout.log_ids))) == (before.log_ids, 4)
    with pytest.raises(InvalidArgument, match="only grow"):
        await catalog.increase_partitions("shop/orders", 3)
    assert (await reader.read(grown.layout.log_ids[3])).records == []
    await eventually(lambda: writer.layout == grown.layout)
    assert await writer.write(Record(b"v"), partition=3) == [(grown.layout.log_ids[3], 0)]


async def test_properties_are_replaced_only_by_a_newer_revision(catalog):
    created = await catalog.create_stream("shop/orders", properties={"a": "1"})
    replaced = await catalog.replace_stream_properties("shop/orders", {"b": "2"}, 5)
    assert (replaced.properties, replaced.source_revision) == ({"b": "2"}, 5)
    assert replaced.metadata_version > created.metadata_version
    for stale in (4, 5):
        assert await catalog.replace_stream_properties("shop/orders", {}, stale) == replaced


async def test_a_dropped_identifier_is_fenced_for_good(catalog, elsewhere, log):
    await log.append(Record(b"v"))
    assert await elsewhere.drop_stream("shop/orders")
    assert not await elsewhere.drop_stream("shop/orders")
    assert not await elsewhere.drop_stream("shop/never")
    with pytest.raises(PartitionLifecycleFenced):
        await log.append(Record(b"late"))
    assert await catalog.drop_namespace("shop")
    await catalog.create_namespace("shop")
    for name in ("shop/orders", "shop/never"):
        for call in ("create_stream", "load_stream", "open_log", "resolve_materialization"):
            with pytest.raises(StreamPermanentlyDeleted):
                await getattr(catalog, call)(name)
    with pytest.raises(PartitionLifecycleFenced):
        await log.open_cursor("late")
    assert await catalog.list_streams("shop") == []


async def test_only_purge_erases_the_records(engine, catalog):
    await catalog.create_stream("shop/orders", config=STANDARD)
    log = await catalog.open_log("shop/orders")
    await log.append(Record(b"v"))
    await catalog.drop_stream("shop/orders")
    assert await objects_after_gc(engine)
    assert await offsets(log) == [0]
    await catalog.drop_stream("shop/orders", purge=True)
    with pytest.raises(StreamPermanentlyDeleted):
        await log.read_entries()
    assert await objects_after_gc(engine) == []


async def test_table_catalogs(catalog, elsewhere):
    lake = TableCatalog("lake", "ICEBERG")
    await catalog.register_table_catalog(lake)
    with pytest.raises(AlreadyExists):
        await catalog.register_table_catalog(lake)
    with pytest.raises(InvalidArgument, match="secret"):
        dsn = {"dsn": "http://user:hunter2@127.0.0.1"}
        await catalog.register_table_catalog(TableCatalog("house", "CLICKHOUSE", dsn))
    assert await elsewhere.list_table_catalogs() == [lake]
    assert await elsewhere.get_table_catalog("lake") == lake
    assert [await catalog.unregister_table_catalog("lake") for _ in range(2)] == [True, False]
    assert await elsewhere.get_table_catalog("lake") is None


async def test_policies_resolve_from_stream_then_namespace_then_cluster(catalog, log):
    async def table():
        resolved = await catalog.resolve_materialization("shop/orders")
        return resolved and resolved.full_name

    await catalog.register_table_catalog(TableCatalog("lake", "ICEBERG"))
    assert await table() is await catalog.materialization_status("shop/orders") is None

    default = MaterializationPolicy(catalog_ref="lake")
    await catalog.set_cluster_default_materialization(default)
    assert await catalog.cluster_default_materialization() == default
    assert await table() == "lake.shop.orders"
    status = await catalog.materialization_status("shop/orders")
    assert (status.state, status.table) == (MaterializationState.PENDING, "lake.shop.orders")

    naming = TableNaming("raw_${stream.name}")
    await catalog.set_namespace_materialization(
        "shop", MaterializationPolicy(catalog_ref="lake", table_naming=naming)
    )
    assert await table() == "lake.shop.raw_orders"
    own = MaterializationPolicy(table_identifier=TableIdentifier("sales", "all"))
    await catalog.set_stream_materialization("shop/orders", own)
    assert await table() == "lake.sales.all"
    await catalog.set_stream_materialization("shop/orders", MaterializationPolicy(enabled=False))
    assert await table() is None

    await catalog.clear_stream_materialization("shop/orders")
    assert await table() == "lake.shop.raw_orders"
    await catalog.clear_namespace_materialization("shop")
    assert await table() == "lake.shop.orders"
    await catalog.set_cluster_default_materialization(None)
    assert await table() is None


async def test_use_after_close_is_a_clear_error(stores):
    async with lakestream.open(metadata=stores.metadata, storage=stores.storage) as catalog:
        await catalog.create_namespace("shop")
        await catalog.create_stream("shop/orders")
        async with await catalog.open_log("shop/orders") as closed:
            its_cursor = await closed.open_cursor("c")
        for call in (closed.get_last_offset, its_cursor.read_entries):
            with pytest.raises(Closed, match=f"log {closed.id} is closed"):
                await call()
        await closed.close()

        log = await catalog.open_log("shop/orders")
        writer = await catalog.open_writer("shop/orders")
        reader = await catalog.open_reader("shop/orders")
        await log.append(Record(b"v"))
        following = log.records(follow=True)
        await anext(following)
        waiting = asyncio.ensure_future(anext(following))
    for call in (
        waiting,
        catalog.list_namespaces(),
        catalog.create_namespace("late"),
        log.append(Record(b"v")),
        writer.write(Record(b"v")),
        reader.read(log.id),
    ):
        with pytest.raises(Closed, match="is closed"):
            await call
