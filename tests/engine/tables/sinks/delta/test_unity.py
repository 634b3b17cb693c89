"""The Unity Catalog sink, against a stand-in, with MinIO behind it where credentials matter."""

import contextlib
import json
from unittest import mock

import boto3
import deltalake
import pyarrow as pa
import pytest
from unitycatalog.client.models import Privilege, TableType

from lakestream.api.policy import PartitionField, TableIdentifier, Transform
from lakestream.tables.sink import (
    AddColumn,
    CommitConflict,
    Layout,
    SinkUnavailable,
    TableUnusable,
    WidenColumn,
)
from lakestream.tables.sinks.delta.unity import UnitySink
from lakestream.tables.sinks.delta.unity_api import UnityApi
from lakestream.tables.toolkit.claim import Claim
from tests.support import duck
from tests.support.commits import NAME, ORDERS, SOURCE, commit, orders, outside, schema_of
from tests.support.unity import Unity, aws_credentials

FULL_NAME = "main.shop.orders"
CLAIM = Claim(cluster="c", namespace="shop", topic="orders", generation="g", stream_id="s").text()
EXTRA = AddColumn((), pa.field("extra", pa.string()))


@pytest.fixture
def unity(tmp_path):
    with Unity(f"file://{tmp_path}").running() as server:
        yield server


@pytest.fixture
def open_sink(unity):
    with contextlib.ExitStack() as stack:

        def opened(**values):
            connection = outside({**unity.connection, "token": unity.token, **values})
            return stack.enter_context(contextlib.closing(UnitySink(connection)))

        yield opened


def ids(unity, db=None):
    scan = duck.delta_scan(unity.tables[FULL_NAME].storage_location)
    return [row["id"] for row in duck.rows(db or duck.shared("delta"), f"FROM {scan} ORDER BY id")]


def comments(unity):
    return {c.name: c.comment for c in unity.tables[FULL_NAME].columns if c.comment}


def test_the_schema_and_an_external_table_are_created(unity, open_sink, tmp_path):
    schema = schema_of(
        pa.field("id", pa.int64(), False),
        ("price", pa.decimal128(9, 2)),
        ("local", pa.timestamp("us")),
        ("items", pa.list_(pa.struct([("a b", pa.map_(pa.string(), pa.int32()))]))),
    )
    layout = Layout(partition_by=(PartitionField(column="id", transform=Transform.IDENTITY),))
    sink = open_sink()
    assert sink.load(NAME, layout) is None
    commit(sink.create(NAME, schema, layout, CLAIM), [{"id": 1}])
    with pytest.raises(CommitConflict):
        sink.create(NAME, schema, layout, CLAIM)

    info = unity.tables[FULL_NAME]
    assert (info.table_type, info.storage_location) == (
        "EXTERNAL",
        f"file://{tmp_path}/shop/orders",
    )
    assert [(c.name, c.type_name, c.type_text, c.nullable) for c in info.columns] == [
        ("id", "LONG", "bigint", False),
        ("price", "DECIMAL", "decimal(9,2)", True),
        ("local", "TIMESTAMP_NTZ", "timestamp_ntz", True),
        ("items", "ARRAY", "array<struct<`a b`:map<string,int>>>", True),
        ("__partition", "INT", "int", False),
        ("__offset", "LONG", "bigint", False),
        ("__timestamp", "TIMESTAMP", "timestamp", False),
    ]
    assert (info.columns[0].partition_index, info.columns[1].type_scale) == (0, 2)
    assert json.loads(info.columns[0].type_json)["type"] == "long"
    assert ids(unity) == [1]

    sink.load(NAME, layout).arrange()
    assert unity.tables[FULL_NAME] is info


@pytest.mark.parametrize(
    "interrupted",
    [
        None,
        ("GET", "permissions"),
        ("DELETE", "tables"),
        ("POST", "tables"),
        ("PATCH", "permissions"),
    ],
)
def test_columns_follow_the_table_and_grants_survive(unity, open_sink, interrupted):
    table = open_sink().create(NAME, ORDERS, Layout(), CLAIM)
    commit(table, orders([1]))
    unity.grants[FULL_NAME] = {"analysts": [Privilege.SELECT]}
    unity.tables[FULL_NAME].comment = "Orders"
    unity.tables[FULL_NAME].columns[1].comment = "Left by the customer"

    table = open_sink().load(NAME, Layout())
    unity.fails = lambda *call: call == interrupted
    with pytest.raises(SinkUnavailable) if interrupted else contextlib.nullcontext():
        table.evolve([EXTRA], None)
    unity.fails = lambda *call: False
    if interrupted:
        sink = open_sink()
        table = sink.load(NAME, Layout())
        table.arrange()
    commit(table, orders([2]))

    info = unity.tables[FULL_NAME]
    assert (info.columns[-1].name, info.comment) == ("extra", "Orders")
    assert comments(unity) == {"note": "Left by the customer"}
    assert unity.grants[FULL_NAME] == {"analysts": [Privilege.SELECT]}
    assert (ids(unity), table.offsets(SOURCE, 1)) == ([1, 2], {0: 2})


def test_column_comments_outlive_a_wider_type_and_a_rebuild(unity, open_sink):
    schema = schema_of(("id", pa.int32()), ("note", pa.string()))
    commit(open_sink().create(NAME, schema, Layout(), CLAIM), orders([1]))
    unity.tables[FULL_NAME].columns[0].comment = "From the catalog"
    # Spark keeps a comment in the Delta schema.
    theirs = deltalake.DeltaTable(unity.tables[FULL_NAME].storage_location)
    theirs.alter.set_column_metadata("note", {"comment": "From Spark"})
    both = {"id": "From the catalog", "note": "From Spark"}

    table = open_sink().load(NAME, Layout())
    table.evolve([WidenColumn(("id",), pa.int64())], None)
    assert (unity.tables[FULL_NAME].columns[0].type_text, comments(unity)) == ("bigint", both)
    table.replace(schema, Layout(), CLAIM)
    assert (unity.tables[FULL_NAME].columns[0].type_text, comments(unity)) == ("int", both)


@pytest.mark.parametrize("guard", ["row_filter", "mask"])
def test_an_entry_that_hides_data_is_not_made_again_without_that(unity, open_sink, guard):
    open_sink().create(NAME, ORDERS, Layout(), CLAIM)
    entry, get = unity.tables[FULL_NAME], UnityApi.get

    def as_databricks(api, kind, name):
        """The open API's models have neither field."""
        found = get(api, kind, name)
        if kind == "tables":
            (found["columns"][1] if guard == "mask" else found)[guard] = {"function_name": "f"}
        return found

    with mock.patch.object(UnityApi, "get", as_databricks):
        table = open_sink().load(NAME, Layout())
    with pytest.raises(TableUnusable, match="row filter or column masks"):
        table.evolve([EXTRA], None)
    assert unity.tables[FULL_NAME] is entry


def test_an_interrupted_creation_is_finished(unity, open_sink):
    sink = open_sink()
    unity.fails = lambda *call: call == ("POST", "tables")
    with pytest.raises(SinkUnavailable):
        sink.create(NAME, ORDERS, Layout(), CLAIM)
    unity.fails = lambda *call: False
    table = sink.load(NAME, Layout())
    table.arrange()
    commit(table, orders([1]))
    assert ids(unity) == [1]


def test_a_dropped_table_is_gone_and_only_its_own_stream_reuses_the_folder(unity, open_sink):
    sink = open_sink()
    commit(sink.create(NAME, ORDERS, Layout(), CLAIM), orders([1]))
    del unity.tables[FULL_NAME]
    assert sink.load(NAME, Layout()) is None
    with pytest.raises(TableUnusable, match="that the catalog does not list"):
        sink.create(NAME, ORDERS, Layout(), CLAIM.replace('"c"', '"another"'))
    commit(sink.create(NAME, ORDERS, Layout(), CLAIM), orders([2]), source="second")
    assert ids(unity) == [2]


def test_vended_credentials_are_used_cached_and_renewed(unity, open_sink, s3, monkeypatch):
    sts = boto3.client("sts", s3.region, endpoint_url=s3.endpoint)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "that of another store")

    def vending(seconds):
        def vend():
            keys = sts.assume_role(RoleArn="arn:xxx:xxx:xxx:xxxx", RoleSessionName="unity")
            names = ("AccessKeyId", "SecretAccessKey", "SessionToken")
            return aws_credentials(*(keys["Credentials"][name] for name in names), seconds=seconds)

        return vend

    unity.vend = vending(seconds=0)
    table = open_sink(warehouse=f"{s3.url}/unity").create(NAME, ORDERS, Layout(), CLAIM)
    commit(table, orders([1]))
    unity.vend = lambda: aws_credentials(s3.access_key, "revoked", seconds=0)
    with pytest.raises(SinkUnavailable):
        commit(table, orders([2]))

    unity.vend = vending(seconds=3600)
    commit(table, orders([2]))
    unity.calls.clear()
    commit(table, orders([3]))
    assert unity.calls == []
    with duck.connect("delta", s3=s3.environment) as db:
        assert ids(unity, db) == [1, 2, 3]


def test_what_is_wrong_with_the_catalog_is_named(unity, open_sink):
    open_sink().check()
    with pytest.raises(SinkUnavailable, match="401 UNAUTHENTICATED") as refused:
        open_sink(token="hunter2").check()
    assert "hunter2" not in str(refused.value)
    with pytest.raises(SinkUnavailable, match="has no catalog 'other'"):
        open_sink(catalog="other").load(NAME, Layout())
    with pytest.raises(TableUnusable, match="cannot be part of a table's name"):
        open_sink().load(TableIdentifier(namespace="a.b", name="c"), Layout())

    open_sink().create(NAME, ORDERS, Layout(), CLAIM)
    unity.tables[FULL_NAME].table_type = TableType.MANAGED
    with pytest.raises(TableUnusable, match="not an external Delta table"):
        open_sink().load(NAME, Layout())
    unity.catalogs["main"].storage_root = None
    with pytest.raises(TableUnusable, match=r"connection\.warehouse"):
        open_sink().load(TableIdentifier(namespace="shop", name="new"), Layout())
