"""Compaction, retention, the library, tables and recovery see only committed records."""

import json

import duckdb
import pytest
import sqlalchemy as sa

from lakestream import StreamCatalog
from lakestream.api.errors import OlderProcesses
from lakestream.api.logs import Tier, is_pack
from lakestream.api.transactions import TransactionRefused
from lakestream.library.reading import LogView
from lakestream.metadata import schema
from lakestream.metadata.cluster import processes
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log import undecided
from lakestream.objects import folder_of
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of, maintenance_of
from lakestream.roles.gc import apply_retention, collector_of
from lakestream.storage.cluster import fence
from lakestream.storage.compaction import schedule
from lakestream.transactions.coordinator import TransactionCoordinator
from lakestream.transactions.sql import steps
from tests.support.lake_fixtures import iceberg, iceberg_harness  # noqa: F401
from tests.support.logs import AUTO, append, keys_in, new_logs, read_all
from tests.support.recovery import SHORT_FENCE, backup, lose_journal, recovered
from tests.support.transactions import EngineProducer


async def row_of(engine, log_id):
    return (await engine.metadata.read(logs.load, [log_id]))[log_id]


@pytest.mark.parametrize("config", [AUTO, None], ids=["inline", "wal"])
async def test_packs_and_files_stop_at_an_open_transaction(engine, config, monkeypatch):
    [log_id] = await new_logs(engine, 1, config)
    doomed, kept = EngineProducer(engine, "doomed"), EngineProducer(engine, "kept")
    await append(engine, log_id, b"a")
    await doomed.write(log_id, b"x")
    await kept.write(log_id, b"b")
    await doomed.write(log_id, b"x")
    await append(engine, log_id, b"c")
    await kept.end(True)

    async def pack():
        with monkeypatch.context() as patch:
            patch.setattr(schedule, "MAX_LOOSE_WAIT", 0)
            await compaction_of(engine).run(3600)
        return [(e.start, e.end) for e in await engine.logs.entries(log_id) if is_pack(e.key)]

    assert await pack() == [(0, 1)]
    await doomed.end(False)
    await doomed.write(log_id, b"x")
    await kept.write(log_id, b"d")
    await doomed.end(False)
    assert await pack() == [(0, 1), (2, 3), (4, 5)]
    for _ in range(2):  # The second pass crosses the gap before the open transaction.
        await compaction_of(engine).run()
    assert (await row_of(engine, log_id)).compacted_offset == 6
    assert not await engine.metadata.read(logs.waiting)
    assert (await engine.metadata.read(logs.inline_backlog))[1] is None

    await kept.end(True)
    await doomed.write(log_id, b"x")
    await doomed.end(False)
    await compaction_of(engine).run()
    await maintenance_of(engine).run()
    await collector_of(engine).collect(0)
    assert await read_all(engine, log_id) == [(0, b"a"), (2, b"b"), (4, b"c"), (6, b"d")]
    assert {entry.tier for entry in await engine.logs.entries(log_id)} == {Tier.PARQUET}
    row = await row_of(engine, log_id)
    assert (row.waiting_bytes, row.inline_bytes, row.aborted_records) == (0, 0, 4)
    assert await keys_in(engine, "wal") == []
    assert [damage async for damage in verify(engine, deep=True)] == []


async def test_an_aborted_record_supersedes_no_key(embedded_engine, embedded_stores):
    engine, config = (
        embedded_engine,
        {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"},
    )
    [log_id] = await new_logs(engine, 1, AUTO | config)
    producer = EngineProducer(engine)
    for value, commit in ((b"old", True), (b"new", True), (b"doomed", False), (b"open", None)):
        await producer.write(log_id, value, key=b"k")
        if commit is not None:
            await producer.end(commit)
    await compaction_of(engine).run()
    await maintenance_of(engine).run()
    await collector_of(engine).collect(0)
    files = f"{folder_of(embedded_stores.storage)}/compacted/*/*.parquet"
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as reader:
        assert reader.execute("SELECT value FROM read_parquet(?)", [files]).fetchall() == [
            (b"new",)
        ]


async def test_retention_waits_for_an_open_transaction(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, AUTO | {"retention.ms": "0"})
    await append(engine, log_id, b"expired")
    await (producer := EngineProducer(engine)).write(log_id, b"open")
    await apply_retention(engine)
    await producer.end(True)
    assert await read_all(engine, log_id) == [(1, b"open")]


async def test_the_library_and_its_cursors_end_at_an_open_transaction(embedded_engine):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, AUTO)
    producer = EngineProducer(engine)
    async with StreamCatalog(engine) as catalog:
        log = await catalog.open_log(engine.catalog.current.by_log[log_id].full_name)
        cursor = await log.open_cursor("c")
        await append(engine, log_id, b"a")
        await producer.write(log_id, b"doomed")
        await append(engine, log_id, b"b")
        assert [record.value async for record in log.records()] == [b"a"]
        assert await cursor.get_number_of_entries_in_backlog() == await log.get_message_count() == 1
        assert [record.value async for record in cursor] == [b"a"]
        following = log.records(1, follow=True)
        await producer.end(False)
        await producer.write(log_id, b"doomed")
        await producer.end(False)
        assert (await anext(following)).value == b"b"
        assert [record.value async for record in cursor] == [b"b"]
        await following.aclose()


async def test_a_follower_rests_while_another_process_has_a_transaction_open(embedded_stores):
    async with embedded_stores.open() as engine, embedded_stores.open() as other:
        [log_id] = await new_logs(other, 1, AUTO)
        await (producer := EngineProducer(other)).write(log_id, b"open")
        engine.tail.learn({log_id: 1})  # As from a notification, which tells only the end.
        await LogView(engine, log_id).wait(0)
        assert not await engine.reader.wait({log_id: 0}, 0)
        await producer.end(True)
        assert await engine.reader.wait({log_id: 0}, 60)


async def test_a_table_gets_committed_records_and_can_be_rebuilt(iceberg):  # noqa: F811
    await iceberg.declare()
    [log_id], producer = iceberg.stream().log_ids, EngineProducer(iceberg.engine)

    async def write(number):
        await producer.write(log_id, json.dumps({"id": number}).encode())

    await iceberg.produce({"id": 0})
    await write(1)
    await iceberg.deliver({"id": 2})
    assert await iceberg.column("id") == [0]
    await producer.end(False)
    await write(3)
    await producer.end(True)
    await iceberg.deliver()
    await write(4)
    await producer.end(False)
    await iceberg.deliver()
    assert (await iceberg.column("id"), (await iceberg.bounds()).materialized) == ([0, 2, 3], 5)
    await write(5)
    await iceberg.set_policy(rebuildToken="again")
    await iceberg.deliver()
    status = await iceberg.status()
    assert (await iceberg.column("id"), status.state) == ([0, 2, 3], "RUNNING"), status


async def test_any_broker_finishes_an_abort_that_another_left(embedded_engine, monkeypatch):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, AUTO)
    producer = EngineProducer(engine)
    for _ in range(3):
        await producer.write(log_id, b"doomed")
    monkeypatch.setattr(undecided, "ABORTED_ENTRIES", 1)
    arguments = producer.caller, producer.who, False, 0, float
    assert (await engine.metadata.write(steps.end, *arguments, watermark=False)).again
    assert (await engine.reader.bounds_of(log_id)).stable == 0
    await TransactionCoordinator(engine.metadata, engine.tail).sweep()
    assert ((await engine.reader.bounds_of(log_id)).stable, await read_all(engine, log_id)) == (
        3,
        [],
    )


@pytest.mark.parametrize("has_journal", [True, False])
async def test_what_a_backup_holds_open_is_recovered_whole_or_aborted(
    embedded_stores, monkeypatch, has_journal
):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, AUTO)
        await (producer := EngineProducer(engine)).write(log_id, b"committed")
        await producer.end(True)
        await producer.write(log_id, b"first half")
        await append(engine, log_id, b"plain")
        restored, who = backup(embedded_stores), producer.who
        await producer.write(log_id, b"second half")
        await producer.end(True)
    if not has_journal:
        await lose_journal(restored)
    await recovered(restored, skip_damage=not has_journal)
    async with restored.open() as engine:
        whole = list(enumerate([b"committed", b"first half", b"plain", b"second half"]))
        assert await read_all(engine, log_id) == (whole if has_journal else [whole[0], whole[2]])
        bounds = await engine.reader.bounds_of(log_id)
        assert bounds.stable == bounds.end
        with pytest.raises(TransactionRefused, match="expired"):
            await EngineProducer(engine).coordinator.end(producer.caller, who, True, 0, float)


async def test_the_first_transactional_id_waits_for_format_2(embedded_engine, monkeypatch):
    engine = embedded_engine
    [log_id] = await new_logs(engine, 1, AUTO)
    lowered = schema.cluster.update().values(format=1)
    await engine.metadata.write(lambda connection: connection.execute(lowered), watermark=False)
    with monkeypatch.context() as patch:
        patch.setattr(processes, "live", lambda _: [processes.Process("compactor", format=1)])
        with pytest.raises(OlderProcesses, match="a compactor"):
            await EngineProducer(engine).write(log_id, b"x")
    await EngineProducer(engine).write(log_id, b"x")
    query = sa.select(schema.cluster.c.format)
    assert await engine.metadata.read(lambda connection: connection.scalar(query)) == 2
