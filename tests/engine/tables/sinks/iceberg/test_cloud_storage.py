"""S3 Tables and Azure, on stand-ins. The ecosystem tests have Azure on Microsoft's emulator."""

import contextlib
from urllib.parse import urlsplit

import boto3
import pytest
from moto.server import create_backend_app
from pyiceberg.catalog.sql import SqlCatalog
from werkzeug.serving import make_server

from lakestream.tables.sink import Layout
from lakestream.tables.sinks.iceberg.files import CatalogFiles
from lakestream.tables.sinks.iceberg.sink import IcebergSink
from tests.support.commits import NAME, ORDERS, commit, orders, outside
from tests.support.iceberg_catalogs import RestCatalogServer, json_server, serving
from tests.support.iceberg_tables import DAY_MS

BUCKET = "96076612-1454-4a44-example--table-s3"


@pytest.fixture
def s3_tables(tmp_path):
    """A REST catalog over moto's S3, which answers a list or a delete as a table bucket does."""
    s3, refused = create_backend_app("s3"), []

    def table_bucket(request, respond):
        if request["REQUEST_METHOD"] == "DELETE" or "list-type" in request["QUERY_STRING"]:
            refused.append(request["RAW_URI"])
            respond("405 Method Not Allowed", [])
            return [b"<Error><Code>MethodNotAllowed</Code></Error>"]
        return s3(request, respond)

    with contextlib.ExitStack() as stack:
        port = stack.enter_context(serving(make_server("127.0.0.1", 0, table_bucket, True)))
        keys = {
            "s3.endpoint": f"http://127.0.0.1:{port}",
            "s3.region": "us-east-1",
            "s3.access-key-id": "a",
            "s3.secret-access-key": "b",
        }
        client = boto3.Session("a", "b").client("s3", "us-east-1", endpoint_url=keys["s3.endpoint"])
        client.create_bucket(Bucket=BUCKET)
        uri = f"sqlite:///{tmp_path}/rest.db"
        inside = stack.enter_context(serving(make_server("127.0.0.1", 0, s3, True)))
        service = {**keys, "s3.endpoint": f"http://127.0.0.1:{inside}"}
        catalog = SqlCatalog("server", uri=uri, warehouse=f"s3://{BUCKET}", **service)
        server = RestCatalogServer(stack.enter_context(catalog))
        server.tokens.add("fixed")
        port = stack.enter_context(serving(json_server(server.answer)))
        sink = IcebergSink(outside({"uri": f"http://127.0.0.1:{port}", "token": "fixed", **keys}))
        yield stack.enter_context(contextlib.closing(sink)), catalog, refused


@pytest.mark.parametrize(("age_ms", "kept"), [(None, 3), (DAY_MS, 1)])
def test_s3_tables_is_left_to_remove_files_and_unless_told_otherwise_snapshots(
    s3_tables, clock, age_ms, kept
):
    sink, catalog, refused = s3_tables
    sink.connection.properties["write.metadata.previous-versions-max"] = "1"
    table = sink.create(NAME, ORDERS, Layout(key=("id",), snapshot_retention_ms=age_ms), "claim")
    for note in "abc":
        commit(table, orders([1], note))
    clock.ahead_ms = 2 * DAY_MS
    table.upkeep()

    theirs = catalog.load_table((NAME.namespace, NAME.name))
    assert theirs.scan().to_arrow()["note"].to_pylist() == ["c"]
    assert (len(theirs.snapshots()), refused) == (kept, [])


@pytest.mark.parametrize("name", [".acme.dfs.core.windows.net", ".acme", ""])
def test_a_sas_token_goes_to_its_account(name):
    asked = []

    def azure(request, respond):
        asked.append(urlsplit(request["RAW_URI"])[2:4])
        respond("403 Forbidden", [])
        return []

    with serving(make_server("127.0.0.1", 0, azure, True)) as port:
        properties = {
            **{f"adls.{api}-storage-authority": f"127.0.0.1:{port}" for api in ("blob", "dfs")},
            **{f"adls.{api}-storage-scheme": "http" for api in ("blob", "dfs")},
            # With no credential at all, Azure's library would ask the machine's metadata service.
            "adls.account-key": "dW51c2Vk",
            "adls.sas-token.other.dfs.core.windows.net": "sig=another",
            f"adls.sas-token{name}": "sig=secret",
        }
        with pytest.raises(OSError, match="403"):
            CatalogFiles(properties).read("abfss://lake@acme.dfs.core.windows.net/shop/a.json")
    assert set(asked) == {("/acme/lake/shop/a.json", "sig=secret")}
