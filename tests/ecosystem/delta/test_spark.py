"""Spark with Delta's own connector, as another writer and as the judge of what is left."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from lakestream.tables.sink import Layout, TableUnusable
from lakestream.tables.sinks.delta.sink import DeltaSink
from tests.support.commits import NAME, ORDERS, SOURCE, commit, keys_of, orders, outside
from tests.support.delta import DeltaFolder
from tests.support.proxy import Proxies, Proxy
from tests.support.rewrites import as_text, finish, rewrite_of
from tests.support.spark import Spark
from tests.support.waiting import until

pytestmark = pytest.mark.long

ARTIFACTS = ("io.delta:delta-spark_4.1_2.13:4.4.1", "org.apache.hadoop:hadoop-aws:3.4.2")
COLUMNS = (
    "id BIGINT NOT NULL, note STRING,"
    " __partition INT NOT NULL, __offset BIGINT NOT NULL, __timestamp TIMESTAMP NOT NULL"
)


@pytest.fixture(scope="module")
def spark(tmp_path_factory, minio):
    """It reaches MinIO through a proxy, where a test can hold one of its requests."""
    with Proxies() as proxies:
        settings = {
            "sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
            "sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
            "databricks.delta.snapshotPartitions": "1",
            "hadoop.fs.s3a.endpoint": f"http://127.0.0.1:{proxies.to(minio.port).port}",
            "hadoop.fs.s3a.endpoint.region": minio.region,
            "hadoop.fs.s3a.path.style.access": "true",
            "hadoop.fs.s3a.aws.credentials.provider": (
                "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider"
            ),
            "hadoop.fs.s3a.access.key": minio.access_key,
            "hadoop.fs.s3a.secret.key": minio.secret_key,
        }
        with Spark(tmp_path_factory.mktemp("spark"), ARTIFACTS, settings) as running:
            yield running


@pytest.fixture
def hold():
    """Delays the PUT of `key` on connections made from here on, until `release` is set."""
    held = SimpleNamespace(key=None, reached=threading.Event(), release=threading.Event())
    pump = Proxy._pump

    def holding(proxy, reader, *ends):
        async def read(size):
            data = await reader.read(size)
            if held.key and data.startswith(b"PUT ") and held.key in data.partition(b"\r")[0]:
                held.reached.set()
                await asyncio.to_thread(held.release.wait)
            return data

        return pump(proxy, SimpleNamespace(read=read), *ends)

    with mock.patch.object(Proxy, "_pump", holding), contextlib.ExitStack() as stack:
        stack.callback(held.release.set)
        yield held


def test_a_commit_that_spark_overwrites_on_s3_is_noticed(spark, s3, hold):
    sink = DeltaSink(outside({"warehouse": s3.url, **keys_of(s3)}))
    theirs = f"delta.`s3a://{s3.name}/shop/orders`"
    table = sink.create(NAME, ORDERS, Layout(), "claim")
    commit(table, orders([1]))

    hold.key = b"%020d.json" % 2
    with ThreadPoolExecutor(1) as thread:
        insert = thread.submit(spark.sql, f"INSERT INTO {theirs} VALUES (100, 's', 9, 0, now())")
        try:
            until(lambda: hold.reached.is_set() or insert.done(), timeout=600)
            commit(table, orders([2]))
            commit(table, orders([3]))
        finally:
            hold.release.set()
        insert.result()
    assert spark.column(f"SELECT id FROM {theirs} ORDER BY id") == [1, 3, 100]
    with pytest.raises(TableUnusable, match="overwrote version 2 "):
        sink.load(NAME, Layout()).offsets(SOURCE, 1)

    spark.sql(f"ALTER TABLE {theirs} UNSET TBLPROPERTIES ('lakestream.overwritten')")
    commit(sink.load(NAME, Layout()), orders([4]))
    assert spark.column(f"SELECT id FROM {theirs} ORDER BY id") == [1, 3, 4, 100]


def adopted(spark, lake, properties):
    theirs = f"delta.`{lake.folder}`"
    spark.sql(f"CREATE TABLE {theirs} ({COLUMNS}) USING delta TBLPROPERTIES ({properties})")
    table = lake.load()
    table.set_claim("ours")
    return table, theirs


def test_a_table_that_spark_set_to_keep_a_year_keeps_it(spark, tmp_path):
    lake = DeltaFolder(tmp_path)
    year = "'delta.logRetentionDuration' = '{0}', 'delta.deletedFileRetentionDuration' = '{0}'"
    table, theirs = adopted(spark, lake, year.format("365 days"))
    commit(table, orders([0]))
    first = lake.theirs().version()
    for number in range(1, 10):
        commit(table, orders([number]))
    lake.age(days=300)
    table.upkeep()
    assert spark.column(f"SELECT id FROM {theirs} VERSION AS OF {first}") == [0]
    spark.sql(f"VACUUM {theirs}")  # Spark reads the durations as they are now spelled.
    assert spark.column(f"SELECT id FROM {theirs} VERSION AS OF {first}") == [0]


def test_maintenance_leaves_deletion_vectors_that_are_in_use(spark, tmp_path):
    lake = DeltaFolder(tmp_path)
    table, theirs = adopted(spark, lake, "'delta.enableDeletionVectors' = 'true'")
    commit(table, orders(range(100)))
    spark.sql(f"DELETE FROM {theirs} WHERE id = 50")
    vectors = list(lake.folder.rglob("deletion_vector_*.bin"))
    stray = lake.folder / "deletion_vector_unused.bin"
    stray.write_bytes(b"")
    lake.age(days=8)
    lake.load().upkeep()
    assert vectors and list(lake.folder.rglob("deletion_vector_*.bin")) == vectors
    assert spark.column(f"SELECT id FROM {theirs} ORDER BY id") == [*range(50), *range(51, 100)]


def test_a_rewrite_leaves_out_the_rows_of_deletion_vectors(spark, tmp_path):
    lake = DeltaFolder(tmp_path)
    name = f"delta.`{lake.folder}`"
    vectors = "TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')"
    spark.sql(f"CREATE TABLE {name} ({COLUMNS}) USING delta PARTITIONED BY (note) {vectors}")
    table = lake.load()
    table.set_claim("claim")
    commit(table, orders(range(6), "a b%"))
    spark.sql(f"DELETE FROM {name} WHERE id IN (1, 3)")
    assert list(lake.folder.rglob("deletion_vector_*"))
    table = lake.load()
    before = lake.theirs().version()
    finish(table, rewrite_of(table, id=as_text("id")))
    commit(table, orders(["six"]))
    found = spark.column(f"SELECT id FROM {name} WHERE note = 'a b%' OR id = 'six' ORDER BY id")
    assert found == ["0", "2", "4", "5", "six"]
    assert sorted(spark.column(f"SELECT id FROM {name} VERSION AS OF {before}")) == [0, 2, 4, 5]
