"""The built-in catalog, and reading it over Iceberg REST."""

import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import requests
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError

from lakestream.api.policy import TableIdentifier
from lakestream.api.users import Operation, Rule, User, Verifier
from lakestream.tables.sink import CommitConflict, Layout, TableUnusable
from lakestream.tables.sinks.iceberg import files
from lakestream.tables.sinks.iceberg import sql as pointers
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from lakestream.tables.toolkit.claim import Claim
from tests.support import duck
from tests.support.commits import NAME, ORDERS, SOURCE, commit, orders
from tests.support.iceberg_tables import serve


def claim(namespace="shop", topic="orders"):
    return Claim(
        cluster="c", namespace=namespace, topic=topic, generation="g", stream_id="s"
    ).text()


@pytest.fixture
def folder_engine(embedded_stores, background):
    return background.enter(embedded_stores.open())


def test_readers_attach_and_see_each_commit(stores, background, monkeypatch):
    # Small enough for these files to be read by ranges and written in parts.
    monkeypatch.setattr(files, "SMALL_BYTES", 5000)
    monkeypatch.setattr(files, "SPOOL_BYTES", 5000)
    engine = background.enter(stores.open())
    sink, url = IcebergSink(background.connection(engine)), serve(background, engine)
    sink.check()
    layout = Layout(key=("id",), max_snapshots=2)
    table, stale = sink.create(NAME, ORDERS, layout, claim()), sink.load(NAME, layout)
    with pytest.raises(CommitConflict):
        sink.create(NAME, ORDERS, layout, claim())

    db = duck.attach(duck.connect(s3=stores.environment), url)
    assert duck.rows(db, "FROM lake.shop.orders") == []
    chance, model = random.Random(1), {}
    for _ in range(12):
        rows = {n: chance.randbytes(20).hex() for n in chance.sample(range(2000), 300)}
        commit(table, {"id": list(rows), "note": list(rows.values())})
        table.upkeep()
        model |= rows
    with pytest.raises(CommitConflict):
        commit(stale, orders([1]))

    assert dict(db.execute("SELECT id, note FROM lake.shop.orders").fetchall()) == model
    assert db.execute("SELECT schema, name FROM (SHOW ALL TABLES)").fetchall() == [
        ("shop", "orders")
    ]
    catalog = RestCatalog("lake", uri=url)
    assert catalog.list_namespaces() == [("shop",)]
    assert catalog.list_tables("shop") == [("shop", "orders")]
    assert catalog.table_exists("shop.orders") and not catalog.table_exists("shop.other")
    theirs = catalog.load_table("shop.orders")
    assert {row["id"]: row["note"] for row in theirs.scan().to_arrow().to_pylist()} == model
    assert theirs.location().startswith(f"{stores.storage}/tables/iceberg/shop/orders-")

    # The sweep of a new sink takes what the stale writer left.
    table = IcebergSink(sink.connection).load(NAME, layout)
    assert table.offsets(SOURCE, 1) == {0: 3600}
    table.upkeep()
    listed = files.ClusterFiles(sink.connection).list(theirs.location())
    assert {path for path in listed if path.endswith(".json")} == {
        theirs.metadata_location,
        *(entry.metadata_file for entry in theirs.metadata.metadata_log),
    }


def test_readers_are_told_the_outside_endpoint_and_no_key(server_stores, s3, background):
    engine = background.enter(server_stores.open())
    IcebergSink(background.connection(engine)).create(NAME, ORDERS, Layout(), claim())
    url = serve(background, engine, external_storage_endpoint="http://localhost:8333")
    for path, field in (("config", "defaults"), ("namespaces/shop/tables/orders", "config")):
        reply = requests.get(f"{url}/v1/{path}", timeout=60)
        assert reply.json()[field]["s3.endpoint"] == "http://localhost:8333"
        assert s3.secret_key not in reply.text and s3.endpoint not in reply.text
        assert not any("key" in name for name in reply.json()[field])


def test_every_file_is_synced_before_the_commit_is_visible(folder_engine, background, monkeypatch):
    synced, real = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (real(fd), synced.add(os.fstat(fd).st_ino)))
    sink = IcebergSink(background.connection(folder_engine))
    commit(sink.create(NAME, ORDERS, Layout(), claim()), orders([1]))
    paths = list(Path(folder_engine.storage_url.removeprefix("file://"), "tables").rglob("*"))
    assert sum(path.is_file() for path in paths) == 5
    assert {path.stat().st_ino for path in paths} <= synced


def test_any_name_stays_inside_the_prefix_and_can_be_read(folder_engine, background):
    sink = IcebergSink(background.connection(folder_engine))
    names = [
        ("..", ".."),
        ("a/b", "../../../wal"),
        ("a.b", "{x} 100%?#"),
        ("a_b", "ż"),
        ("a_b", "_"),
    ]
    for n, (namespace, name) in enumerate(names):
        identifier = TableIdentifier(namespace=namespace, name=name)
        commit(sink.create(identifier, ORDERS, Layout(), claim()), orders([n]))

    root = Path(folder_engine.storage_url.removeprefix("file://"))
    written = [path.relative_to(root).parts for path in root.parent.rglob("*.parquet")]
    assert [(*parts[:2], len(parts)) for parts in written] == [("tables", "iceberg", 6)] * 5
    catalog = RestCatalog("lake", uri=serve(background, folder_engine))
    for n, identifier in list(enumerate(names))[1:]:
        assert catalog.load_table(identifier).scan().to_arrow()["id"].to_pylist() == [n]

    elsewhere = background.connection(folder_engine, {"write.data.path": f"file://{root}/wal"})
    with pytest.raises(TableUnusable, match="keeps its tables under"):
        commit(IcebergSink(elsewhere).create(NAME, ORDERS, Layout(), claim()), orders([1]))


def test_a_restored_database_finds_the_table_where_it_has_got_to(folder_engine, background):
    sink, store = IcebergSink(background.connection(folder_engine)), folder_engine.metadata
    table = sink.create(NAME, ORDERS, Layout(), claim())
    backup = background.run(store.read(pointers.find, "shop", "orders"))
    for n in range(12):
        commit(table, orders([n]))
    latest = background.run(store.read(pointers.find, "shop", "orders"))
    assert background.run(store.write(pointers.swap, latest.metadata_key, backup, watermark=False))

    assert sink.load(NAME, Layout()).offsets(SOURCE, 1) == {0: 12}
    assert background.run(store.read(pointers.find, "shop", "orders")) == latest


def test_the_broker_serves_the_catalog_without_pyiceberg():
    script = "import sys, lakestream.web.iceberg; sys.exit('pyiceberg' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_catalog_is_read_only(folder_engine, background):
    IcebergSink(background.connection(folder_engine)).create(NAME, ORDERS, Layout(), claim())
    url = serve(background, folder_engine)
    for method, path, status in [
        ("POST", "namespaces", 403),
        ("POST", "namespaces/shop/tables/orders", 403),
        ("DELETE", "namespaces/shop/tables/orders", 403),
        ("GET", "namespaces/shop/views", 404),
        ("GET", "namespaces/a%00b/tables", 400),
    ]:
        reply = requests.request(method, f"{url}/v1/{path}", timeout=60)
        assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)
    assert RestCatalog("lake", uri=url).table_exists("shop.orders")


def test_a_user_sees_only_the_tables_of_topics_it_may_read(folder_engine, background):
    sink = IcebergSink(background.connection(folder_engine))
    for namespace, topic in (("shop", "orders"), ("shop", "returns"), ("finance", "ledger")):
        name = TableIdentifier(namespace=namespace, name=topic)
        commit(sink.create(name, ORDERS, Layout(), claim(namespace, topic)), orders([1]))
    url = serve(background, folder_engine, authenticated=True)

    def edit(change):
        background.run(folder_engine.catalog.edit(change))

    def login(name, topic, operation=Operation.READ):
        rules = (Rule(topic=topic, operations=(operation,)),)
        user = User(
            name=name, namespace=name.split(".")[0], verifier=Verifier.of(b"pw", name), rules=rules
        )
        edit(lambda draft: draft.put_user(user))
        return RestCatalog(
            "lake",
            uri=url,
            credential=f"{name}:pw",
            **{"oauth2-server-uri": f"{url}/v1/oauth/tokens"},
        )

    def visible(catalog):
        return [
            table[1] for space in catalog.list_namespaces() for table in catalog.list_tables(space)
        ]

    finance = login("finance.all", "*")
    assert visible(finance) == ["ledger"]
    assert visible(login("shop.one", "orders")) == ["orders"]
    assert visible(login("shop.writer", "*", Operation.WRITE)) == []
    with pytest.raises(NoSuchTableError):
        finance.load_table("shop.orders")
    with pytest.raises(NoSuchNamespaceError):
        finance.list_tables("shop")
    assert not finance.namespace_exists("shop")
    assert requests.get(f"{url}/v1/namespaces", timeout=60).status_code == 401

    def topics(draft):
        draft.create_topic("finance", "returns")  # The name of a topic that is gone.
        granted = draft.create_topic("shop", "orders")
        draft.update_stream(granted, grants={"finance": (Operation.READ,)})

    edit(topics)
    assert visible(finance) == ["ledger", "orders"]
