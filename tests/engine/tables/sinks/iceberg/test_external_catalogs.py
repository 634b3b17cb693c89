"""Catalogs outside the cluster. REST and Hive are stand-ins, and Glue is moto's."""

import contextlib
import socket

import pyarrow as pa
import pytest
from moto.server import ThreadedMotoServer
from pyiceberg.catalog import load_catalog
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.exceptions import OAuthError, UnauthorizedError

from lakestream.api.policy import PartitionField, TableIdentifier, Transform
from lakestream.tables.sink import AddColumn, CommitConflict, Layout, TableUnusable
from lakestream.tables.sinks.iceberg.catalogs import clients, external
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from tests.support import duck
from tests.support.commits import NAME, ORDERS, SOURCE, commit, keys_of, orders, outside
from tests.support.iceberg_catalogs import RestCatalogServer, hive_server, json_server, serving

GLUE_KEYS = {"glue.access-key-id": "a", "glue.secret-access-key": "b", "glue.region": "eu-west-1"}


@pytest.fixture
def open_sink():
    with contextlib.ExitStack() as stack:
        yield lambda values: stack.enter_context(contextlib.closing(IcebergSink(outside(values))))


@pytest.fixture
def rest_server(s3, tmp_path):
    uri = f"sqlite:///{tmp_path}/rest.db"
    with SqlCatalog("server", uri=uri, warehouse=s3.url, **keys_of(s3)) as catalog:
        server = RestCatalogServer(catalog)
        with serving(json_server(server.answer)) as port:
            server.uri = f"http://127.0.0.1:{port}"
            yield server


@pytest.fixture
def rest(rest_server):
    rest_server.tokens.add("fixed")
    return {"type": "rest", "uri": rest_server.uri, "token": "fixed"}


@pytest.fixture
def sql(postgres_url, s3):
    uri = postgres_url.replace("postgresql://", "postgresql+psycopg://")
    return {"type": "sql", "uri": uri, "warehouse": s3.url}


@pytest.fixture
def glue(s3):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    yield {"type": "glue", "glue.endpoint": endpoint, "warehouse": s3.url, **GLUE_KEYS}
    server.stop()


@pytest.fixture
def hive(s3):
    with serving(hive_server()) as port:
        yield {"type": "hive", "uri": f"thrift://127.0.0.1:{port}", "warehouse": s3.url}


def read(values, s3, name=("shop", "orders")):
    with load_catalog("lake", **values, **keys_of(s3)) as catalog:
        scan = duck.iceberg_scan(catalog.load_table(name).metadata_location)
    with duck.connect(s3=s3.environment) as db:
        return db.execute(f"SELECT id, note FROM {scan} ORDER BY id").fetchall()


@pytest.mark.parametrize("kind", ["sql", "rest", "glue", "hive"])
def test_a_table_lives_its_whole_life_in_the_catalog(kind, request, s3, open_sink):
    values = request.getfixturevalue(kind)
    sink, layout = open_sink(values), Layout(key=("id",), max_snapshots=1)
    sink.check()
    assert sink.load(NAME, layout) is None
    table = sink.create(NAME, ORDERS, layout, "claim")
    with pytest.raises(CommitConflict):
        sink.create(NAME, ORDERS, layout, "claim")

    stale = sink.load(NAME, layout)
    commit(table, orders([1, 2, 3], "old"))
    with pytest.raises(CommitConflict):
        commit(stale, orders([1, 2, 3], "old"))

    buckets = (PartitionField(column="id", transform=Transform.BUCKET, parameter="2"),)
    table = sink.load(NAME, Layout(key=("id",), max_snapshots=1, partition_by=buckets))
    table.arrange()
    extra = pa.field("extra", pa.string())
    table.evolve([AddColumn((), extra)], ORDERS.insert(2, extra))
    commit(table, orders([2], "new"), [{"id": 3}])
    table.upkeep()
    assert read(values, s3) == [(1, "old"), (2, "new")]
    assert len([key for key in s3.list() if key.endswith(".parquet")]) == 2
    assert sink.load(NAME, layout).offsets(SOURCE, 1) == {0: 5}

    table.replace(ORDERS, layout, "again")
    commit(table, orders([9]), source="second")
    assert read(values, s3) == [(9, "n")]
    assert sink.load(NAME, layout).claim == "again"


def test_oauth2_tokens_are_fetched_and_renewed(rest_server, s3, open_sink):
    rest_server.credential = "client:secret"
    values = {"uri": rest_server.uri, "oauth2-server-uri": f"{rest_server.uri}/v1/oauth/tokens"}
    with pytest.raises(OAuthError, match="invalid_client"):
        open_sink({**values, "credential": "client:wrong"}).check()
    with pytest.raises(UnauthorizedError):
        open_sink({**values, "token": "wrong"}).check()

    values["credential"] = "client:secret"
    table = open_sink(values).create(NAME, ORDERS, Layout(), "claim")
    rest_server.tokens.clear()
    commit(table, orders([1]))
    assert read(values, s3) == [(1, "n")]


def test_a_commit_is_sent_once_even_if_its_reply_is_lost(rest, rest_server, s3, open_sink):
    table = open_sink(rest).create(NAME, ORDERS, Layout(), "claim")
    rest_server.lose_commit_replies = True
    commit(table, orders([1]))
    commit(table, orders([2]))
    assert (rest_server.commits, read(rest, s3)) == (2, [(1, "n"), (2, "n")])


def test_vended_credentials_are_used_and_renewed(rest, rest_server, s3, open_sink, monkeypatch):
    rest_server.vended = {**keys_of(s3), "s3.secret-access-key": "expired"}
    table = open_sink(rest).create(NAME, ORDERS, Layout(), "claim")
    with pytest.raises(OSError, match=r"(?i)signature"):
        commit(table, orders([1]))

    rest_server.vended = keys_of(s3)
    monkeypatch.setattr(external, "RENEW_SECONDS", 0)
    commit(table, orders([1]))
    assert read(rest, s3) == [(1, "n")]


def test_dots_in_a_namespace_nest_it(rest, s3, open_sink):
    name = TableIdentifier(namespace="company.shop", name="orders")
    commit(open_sink(rest).create(name, ORDERS, Layout(), "claim"), orders([1]))
    assert read(rest, s3, ("company", "shop", "orders")) == [(1, "n")]


def test_hive_falls_over_to_the_next_metastore(hive, open_sink):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        sink = open_sink(
            {**hive, "uri": f"thrift://127.0.0.1:{closed.getsockname()[1]},{hive['uri']}"}
        )
        sink.create(NAME, ORDERS, Layout(), "claim")
    assert open_sink(hive).load(NAME, Layout()).claim == "claim"


@pytest.mark.parametrize("kind", ["rest", "oauth2", "sql", "glue", "hive"])
def test_a_catalog_that_never_answers_times_out(kind, open_sink, monkeypatch):
    monkeypatch.setattr(clients, "TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        at = f"127.0.0.1:{silent.getsockname()[1]}"
        values = {
            "rest": {"uri": f"http://{at}"},
            "oauth2": {
                "uri": f"http://{at}",
                "credential": "a:b",
                "oauth2-server-uri": f"http://{at}",
            },
            "sql": {"uri": f"postgresql://user@{at}/lake"},
            "glue": {"type": "glue", "glue.endpoint": f"http://{at}", **GLUE_KEYS},
            "hive": {"uri": f"thrift://{at}"},
        }
        with pytest.raises(Exception, match=r"(?i)timed? ?out"):
            open_sink(values[kind]).check()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"warehouse": "s3://lake"}, "connection.type must be one of"),
        ({"type": "in-memory"}, "connection.type must be one of"),
        ({"type": "rest"}, "needs connection.uri"),
        ({"uri": "http://127.0.0.1:1", "snapshot-loading-mode": "refs"}, "must be all"),
    ],
)
def test_an_incomplete_connection_names_what_it_lacks(values, message, open_sink):
    with pytest.raises(TableUnusable, match=message):
        open_sink(values).check()


def test_a_missing_warehouse_is_named(lake, open_sink):
    with pytest.raises(TableUnusable, match=r"connection\.warehouse"):
        open_sink({"uri": lake.values["uri"]}).create(NAME, ORDERS, Layout(), "claim")


@pytest.mark.parametrize(("namespace", "name"), [("..", "x"), ("a", ".."), ("a", "../../x")])
def test_a_name_cannot_leave_the_warehouse(lake, namespace, name):
    with pytest.raises(TableUnusable, match="cannot be part of a table's name"):
        lake.sink.create(TableIdentifier(namespace=namespace, name=name), ORDERS, Layout(), "claim")
