"""Tables, merges and key compaction on mirrored logs, which have gaps and old append times."""

import asyncio

import pytest
from confluent_kafka import TopicPartition

from lakestream.api.mirrors import Mirror, Source
from lakestream.roles.mirror import running_mirrors
from lakestream.roles.settings import MirrorSettings
from tests.support import templates
from tests.support.clients import CheckedProducer
from tests.support.lake import UPSERT
from tests.support.waiting import DEADLINE, eventually
from tests.support.zero_copy import open_lake


@pytest.fixture
async def lake(new_stores, sqlite_template, tmp_path):
    stores = new_stores()
    templates.copy_on_sqlite(sqlite_template, stores.metadata)
    async with (
        open_lake(stores, tmp_path) as lake,
        running_mirrors(lake.engine, MirrorSettings(None, tmp_path, 0.1)),
    ):
        yield lake


def transact(writer, *ids, partition=0, commit=True):
    writer.client.begin_transaction()
    for n in ids:
        writer.send("orders", b'{"id": %d}' % n, key=b"%d" % n, partition=partition, timestamp=1000)
    writer.flush()
    (writer.client.commit_transaction if commit else writer.client.abort_transaction)()


def transactional(source):
    writer = CheckedProducer(source.address, {"transactional.id": "w"})
    writer.client.init_transactions(DEADLINE)
    return writer


async def mirror(lake, source):
    declared = Mirror("old", Source(source.address), lake.namespace)
    await lake.engine.catalog.edit(lambda draft: draft.put_mirror(declared))


async def ends_at(lake, *ends):
    return [(await lake.bounds(partition=p)).end for p in range(len(ends))] == list(ends)


async def follow(lake, start, end):
    """Delivers until the copy of the first partition has these bounds."""

    async def is_there():
        await lake.deliver()
        log = await lake.bounds()
        return (log.start, log.materialized, log.end) == (start, end, end)

    await eventually(is_there)


def delete_records(source, offset):
    [deleted] = source.admin.delete_records([TopicPartition("orders", 0, offset)]).values()
    deleted.result(DEADLINE)


async def test_offsets_that_the_source_never_gave_are_neither_missed_nor_lost(source, lake):
    source.create("orders", 2, {"retention.ms": "-1"})
    writer = transactional(source)
    transact(writer, *range(100))
    delete_records(source, 100)
    transact(writer, 1, 2)
    transact(writer, 0, partition=1)
    await lake.declare(partitions=2)
    kinds = {"raw": {"zeroCopy": True}, "keyed": UPSERT}
    for name, policy in kinds.items():
        await lake.add_table(name, **policy)
    await lake.deliver()
    await mirror(lake, source)
    await eventually(lambda: ends_at(lake, 102, 1))
    await follow(lake, 100, 102)
    for end, n in ((105, 3), (108, 4)):
        await asyncio.to_thread(transact, writer, -1, commit=False)
        await asyncio.to_thread(transact, writer, n)
        await asyncio.to_thread(transact, writer, -1, commit=False)
        await follow(lake, 100, end)
    await lake.merge()
    await lake.upkeep()
    await lake.collect()

    async def rebuild(token):
        await lake.set_policy(rebuildToken=token)
        for name, policy in kinds.items():
            await lake.add_table(name, rebuildToken=token, **policy)
        await lake.deliver()
        assert await lake.ids("raw") == [*range(5)]
        for table in ("orders", "keyed"):
            assert await lake.query("SELECT id FROM t ORDER BY id", table) == [
                (n,) for n in range(5)
            ]
        return [await lake.status(of=name) for name in ("", *kinds)]

    for token in ("", "again"):
        assert [(s.missed, s.message) for s in await rebuild(token or None)] == [(0, "")] * 3
    assert await lake.replayed() == [100, 101, 103, 106]
    assert await lake.damage() == []

    delete_records(source, 101)
    await follow(lake, 101, 108)
    assert all("offsets 100 to 100" in status.message for status in await rebuild("too late"))


async def test_a_mirrored_log_is_compacted_by_key_while_it_grows(source, lake):
    config = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"}
    source.create("orders", config=config)
    writer = transactional(source)
    await lake.declare(**UPSERT)
    await mirror(lake, source)
    for end in (3, 6, 9):
        await asyncio.to_thread(transact, writer, 0, end)
        await asyncio.to_thread(transact, writer, -1, commit=False)
        await follow(lake, 0, end)
        await lake.merge()
        await lake.collect()
    assert await lake.replayed() == [1, 4, 6, 7]
    assert await lake.query("SELECT id FROM t ORDER BY id") == [(0,), (3,), (6,), (9,)]
    assert await lake.damage() == []
