"""One seeded run: load, faults, a wait for rest, and a record of what is left."""

import contextlib
import itertools
import json
import random
import time

import pytest
import sqlalchemy as sa

from lakestream.api.logs import Tier
from lakestream.groups.sql.groups import offsets
from lakestream.metadata import schema as tables
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log import transactional_ids
from lakestream.repair.verify import verify
from lakestream.roles.gc import apply_retention, collector_of
from lakestream.transactions.sql.offsets import staged
from tests.chaos import faults
from tests.chaos.cluster import NAMESPACE, PARTITIONS, Cluster
from tests.chaos.history import History
from tests.chaos.transactors import COPIED_FROM, COPIERS
from tests.chaos.workload import GROUPS, KEPT_TOPICS, Workload
from tests.support import duck
from tests.support.harnesses.iceberg import metadata_location
from tests.support.journal import differences_from_journal
from tests.support.logs import keys_in, read_all
from tests.support.waiting import eventually, until

PATIENCE = 300
# A cluster under load keeps two cores busy, so `make chaos` runs one at a time.
alone = pytest.mark.xdist_group("clusters")


def run(seed, folder, count, seconds_between):
    def inflict(cluster, workload, history):
        warm_up(cluster, history)
        choose = random.Random(seed)
        history.faults = faults.inflict(cluster, workload, choose, count, seconds_between)

    return under_load(Cluster, inflict, seed, folder)


def warm_up(cluster, history):
    cluster.run(lambda engine: eventually(lambda: _in_both_lanes(engine), timeout=PATIENCE))
    until(lambda: transactions_commit(history, 0), timeout=PATIENCE)


def under_load(make_cluster, disturb, seed, folder, **options):
    """`options` go to the workload."""
    history = History(copying_group=COPIERS)
    with contextlib.ExitStack() as stack:
        cluster = make_cluster(stack, folder)
        stack.callback(_keep_logs, cluster, folder)
        until(lambda: all(node.answers() for node in cluster.nodes), timeout=PATIENCE)
        with Workload(cluster.bootstrap, history, seed, **options) as workload:
            until(lambda: history.reads, timeout=PATIENCE, what="the first record")
            disturb(cluster, workload, history)
            healed = time.monotonic()
            until(
                lambda: any(w.sent > healed and w.offset for w in history.writes),
                timeout=PATIENCE,
                what="a write after the last fault",
            )
            until(
                lambda: workload.failures or transactions_commit(history, healed),
                timeout=PATIENCE,
                what="a transaction of each kind after the last fault",
            )
            assert not workload.failures, workload.failures
            workload.stop_writing()
            until(lambda: _appends_have_ended(cluster), timeout=PATIENCE, ignoring=OSError)
            cluster.run(
                lambda engine: eventually(lambda: _at_rest(engine, history), timeout=PATIENCE)
            )
        assert not workload.failures, workload.failures
        cluster.halt()
        cluster.run(lambda engine: _record_logs(engine, history))
        _record_tables(cluster, history)
    return history


async def _in_both_lanes(engine):
    """Whether a log of the default profile has both inline and WAL entries."""
    for log_id in engine.catalog.current.topics["orders"].log_ids:
        if {Tier.INLINE, Tier.WAL} <= {entry.tier for entry in await engine.logs.entries(log_id)}:
            return True
    return False


def transactions_commit(history, since):
    """Whether one with offsets and one without have been committed."""
    recent = itertools.takewhile(lambda write: write.sent > since, reversed(history.writes))
    return len({bool(w.source) for w in recent if w.transaction and w.is_promised}) == 2


def _appends_have_ended(cluster):
    """A request that its producer gave up on can still be stored, while a broker holds it."""
    name = "lakestream_kafka_buffered_bytes"
    return not any(broker.metric(name, budget="produce") for broker in cluster.brokers)


async def _at_rest(engine, history):
    """The roles have compacted everything, the tables hold it, and the groups have read it."""
    catalog, rows = await engine.catalog.refresh(), await engine.metadata.read(logs.load)
    assert set(rows) == set(catalog.by_log), "GC has not erased the deleted topics"
    assert all(row.compacted_offset == row.end_offset for row in rows.values()), rows
    assert not await engine.metadata.read(transactional_ids.open_names, 1, due=False)
    last_read = {read[:2]: read.offset for read in sorted(history.reads)}
    for topic in KEPT_TOPICS:
        for number, log_id in enumerate(catalog.topics[topic].log_ids):
            end = rows[log_id].end_offset
            if catalog.topics[topic].policy:
                assert rows[log_id].materialized_offset == end, f"the table of {topic} is behind"
            for group in GROUPS:
                following = last_read.get((group, (topic, number)), -1) + 1
                assert not await read_all(engine, log_id, following), f"{group} is behind"
    return True


async def _record_logs(engine, history):
    # With the roles stopped there is no upload in flight, so the grace period can be none.
    await apply_retention(engine)
    await collector_of(engine).find_orphans(-1)
    await collector_of(engine).collect(0)
    catalog = engine.catalog.current
    for topic in PARTITIONS:
        for number, log_id in enumerate(catalog.topics[topic].log_ids):
            history.starts[topic, number] = (await engine.reader.bounds([log_id]))[log_id].start
            pairs = await read_all(engine, log_id)
            history.logs[topic, number] = [(at, json.loads(value)["id"]) for at, value in pairs]

    query = sa.select(offsets.c.log_id, offsets.c.position).where(offsets.c.group_name == COPIERS)
    positions = dict(await engine.metadata.read(lambda connection: connection.execute(query).all()))
    for number, log_id in enumerate(catalog.topics[COPIED_FROM].log_ids):
        history.copied_up_to[COPIED_FROM, number] = positions.get(log_id, 0)

    def column(of):
        return engine.metadata.read(lambda connection: set(connection.scalars(sa.select(of))))

    stored = {*await keys_in(engine, "wal"), *await keys_in(engine, "compacted")}
    history.leftovers += sorted(stored - await column(tables.log_index.c.object_key))
    for of in (tables.logs.c.id, tables.log_index.c.log_id, tables.producers.c.log_id):
        history.leftovers += [f"{of} = {n}" for n in await column(of) - set(catalog.by_log)]
    for of in (tables.open_ranges.c.producer_id, staged.c.producer_id):
        history.leftovers += [f"{of} = {n}" for n in await column(of)]
    history.leftovers += [str(damage) async for damage in verify(engine, deep=True)]
    await engine.shipper.wait(at_once=True)
    history.leftovers += await differences_from_journal(engine)


def _record_tables(cluster, history):
    outside = "SELECT metadata_location FROM iceberg_tables WHERE table_name = 'accounts'"
    [(accounts,)] = cluster.catalog_server.execute(outside, cluster.catalog_url.rpartition("/")[2])
    orders = metadata_location(cluster.stores, NAMESPACE, "orders")
    with duck.connect(s3=cluster.stores.environment) as db:
        query = f"SELECT __partition, __offset, id FROM {duck.iceberg_scan(orders)}"
        history.append_tables["orders"] = db.execute(query).fetchall()
        query = f"SELECT key, id FROM {duck.iceberg_scan(accounts)}"
        history.upsert_tables["accounts"] = db.execute(query).fetchall()


def _keep_logs(cluster, folder):
    for node in cluster.nodes:
        with contextlib.suppress(FileNotFoundError):
            (folder / f"{node.name}.log").write_text(node.log())
    print(f"The roles' logs are in {folder}")
