"""Spark, DuckDB and PyIceberg read a zero-copy table while the roles merge and trim its topic."""

import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient
from pyiceberg.catalog.rest import RestCatalog

from lakestream.api.policy import MaterializationPolicy, TableCatalog, TableLayout, TableRetention
from lakestream.repair.verify import verify
from lakestream.roles.compactor import running_compactor
from lakestream.roles.gc import running_gc
from lakestream.roles.settings import CompactorSettings, GcSettings
from tests.support import duck
from tests.support.brokers import ThreadBroker
from tests.support.clients import CheckedProducer, consume
from tests.support.commits import Background
from tests.support.logs import keys_in
from tests.support.spark import Spark
from tests.support.waiting import until
from tests.support.zero_copy import crash_in_upkeep, open_lake

pytestmark = pytest.mark.long

TABLE, PARTITIONS, BURST = "lake.shop.orders", 2, 20
SPARK = f"""
SELECT `partition`, `offset`,
    CAST(get_json_object(CAST(value AS string), '$.order.id') AS int) AS id
FROM {TABLE}"""
DUCKDB = f"""SELECT "partition", "offset", (decode(value) ->> '$.order.id')::int FROM {TABLE}"""


def value(partition, offset):
    return b'{"order":  {"id": %d}}' % (offset * PARTITIONS + partition)


def count_of(rows):
    """Checks that each partition has all records from its first on, once, with their own values."""
    for partition in range(PARTITIONS):
        found = sorted(tuple(row[1:]) for row in rows if row[0] == partition)
        assert found == [(n, n * PARTITIONS + partition) for n in range(len(found))]
    assert {row[0] for row in rows} <= set(range(PARTITIONS))
    return len(rows)


def test_three_engines_read_it_while_it_is_merged_and_trimmed(embedded_stores, tmp_path):
    policy = MaterializationPolicy("lake", zero_copy=True)

    def declare(draft):
        draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
        return draft.create_topic("shop", "orders", PARTITIONS, policy=policy)

    def write():
        """Every eighth burst, deletes all but the last records that the table has."""
        producer, admin = CheckedProducer(broker.address), AdminClient(bootstrap)
        for burst in itertools.count():
            for partition, n in itertools.product(range(PARTITIONS), range(BURST)):
                producer.send("orders", value(partition, burst * BURST + n), partition=partition)
            producer.flush()
            end = (burst + 1) * BURST
            until(lambda end=end: in_table() == end, timeout=240)
            if burst % 8 == 7:
                trims = [TopicPartition("orders", p, end - 30) for p in range(PARTITIONS)]
                for done in admin.delete_records(trims).values():
                    done.result(60)
            if stop.is_set():
                break
        return end

    def in_table():
        bounds = background.run(engine.reader.bounds(stream.log_ids))
        return min(each.materialized for each in bounds.values())

    def with_pyiceberg():
        rows = catalog.load_table("shop.orders").scan().to_arrow().to_pylist()
        return [(r["partition"], r["offset"], json.loads(r["value"])["order"]["id"]) for r in rows]

    def operations():
        return [s.summary.operation.value for s in catalog.load_table("shop.orders").snapshots()]

    readers = (
        lambda: [tuple(row.values()) for row in spark.sql(SPARK)],
        lambda: db.execute(DUCKDB).fetchall(),
        with_pyiceberg,
    )
    with (
        Spark(tmp_path) as spark,
        ThreadBroker(embedded_stores) as broker,
        Background() as background,
        ThreadPoolExecutor(1) as thread,
    ):
        stream, stop = broker.edit(declare), threading.Event()
        url, bootstrap = f"{broker.url}/iceberg", {"bootstrap.servers": broker.address}
        spark.attach(type="rest", uri=url)
        spark.sql("SELECT 1")
        engine = background.enter(embedded_stores.open(merge_files=3, row_group_bytes=400))
        background.enter(running_compactor(engine, CompactorSettings(interval=0.3)))
        background.enter(running_gc(engine, GcSettings(interval=0.5, grace_period=1)))
        writing = thread.submit(write)
        try:
            until(in_table)
            catalog, db = RestCatalog("lake", uri=url), duck.attach(duck.connect(), url)
            counts, begun = [0], in_table()
            while len(counts) < 16 or in_table() < begun + 24 * BURST:
                assert not writing.done(), writing.result()
                counts += [count_of(read()) for read in readers]
        finally:
            stop.set()
        end = writing.result()
        assert counts == sorted(counts) and len(set(counts)) > 3
        assert operations().count("replace") > 3 and set(operations()) == {"append", "replace"}
        for read in readers:
            assert count_of(read()) == end * PARTITIONS

        # This release's vectorized reader takes delta-encoded integers, if it is let.
        spark.sql("SET spark.sql.iceberg.vectorization.enabled = true")
        assert count_of(readers[0]()) == end * PARTITIONS
        spark.sql("RESET spark.sql.iceberg.vectorization.enabled")
        filtered = f"FROM {TABLE} WHERE `partition` = 1 AND `offset` >= 5"
        assert spark.column(f"SELECT count(*) {filtered}") == [end - 5]
        assert spark.column(f"SELECT max(`offset`) FROM {TABLE}") == [end - 1]
        assert spark.column(f"SELECT max(size(headers)) FROM {TABLE}") == [0]
        start = background.run(engine.reader.bounds(stream.log_ids))[stream.log_ids[0]].start
        replayed = consume(broker.address, "orders", end - start, offsets={0: start})
        assert start > 0 and replayed == [value(0, n) for n in range(start, end)]

        one = TableLayout(retention=TableRetention(max_snapshots=1))
        expiring = MaterializationPolicy("lake", zero_copy=True, table=one)
        broker.edit(lambda draft: draft.update_stream(stream, policy=expiring))

        def only_its_files_are_left():
            files = catalog.load_table("shop.orders").scan().plan_files()
            return len(files) == len(background.run(keys_in(engine, "compacted"))) < 8 * PARTITIONS

        until(only_its_files_are_left, timeout=120, ignoring=(FileNotFoundError,))
        assert count_of(readers[0]()) == end * PARTITIONS

        async def damage():
            return [each async for each in verify(engine, deep=True)]

        assert background.run(damage()) == []


async def test_a_crash_after_every_write_of_an_attempt_that_does_everything(stores, tmp_path):
    async with open_lake(stores, tmp_path) as zero:
        assert await crash_in_upkeep(zero, step=1) >= 20
