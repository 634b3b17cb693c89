"""Rebuilding a database that is lost or behind, from the bucket alone."""

import asyncio
import contextlib
import dataclasses
import os
import shutil
from unittest import mock

import psycopg
import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient

import lakestream as library
from lakestream.api import errors
from lakestream.metadata.journal import position, rebuild
from lakestream.metadata.log import index
from lakestream.objects import folder_of
from lakestream.repair import replay
from lakestream.repair.plan import plan_recovery, unreported
from lakestream.repair.recover import JournalDamaged, recover
from lakestream.repair.survey import INLINE_LEAP
from lakestream.repair.verify import verify_journal
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster import failover, fence
from lakestream.storage.cluster.pairing import MARKER, read_marker
from lakestream.storage.formats import journal
from lakestream.tables.delivery.commit_loop import CommitLoop
from lakestream.tables.sinks.iceberg.files import wait_on
from tests.engine.tables.delivery import test_redrive as redrives
from tests.support.brokers import ThreadBroker
from tests.support.clients import consume
from tests.support.databases import Standby, restored_copy
from tests.support.debezium import SourceLog
from tests.support.lake import DEBEZIUM, UPSERT, Lake
from tests.support.lake_fixtures import harness, iceberg, iceberg_harness  # noqa: F401
from tests.support.lifecycle import compact, damage
from tests.support.logs import AUTO, append, new_logs, read_all
from tests.support.proxy import Proxies
from tests.support.recovery import (
    backup,
    emptied,
    journalled_rows,
    lakestream,
    opens,
    recovered,
    stop_shipping,
    unpaired,
)
from tests.support.scheduling import step_until_idle
from tests.support.servers import Postgres
from tests.support.waiting import DEADLINE

# What a recovery changes on purpose.
MOVED = {"cluster", "catalog_entries", "logs", "producers", "registry_state", "transactional_ids"}


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 0.2)


async def rows_of(stores):
    async with stores.open() as engine:
        return await journalled_rows(engine)


async def audit(catalog):
    [stream] = await catalog.list_streams("default")
    return await (await catalog.open_log(stream, partition=0)).open_cursor("audit")


async def acknowledge_one(stores):
    async with library.open(metadata=stores.metadata, storage=stores.storage) as catalog:
        cursor = await audit(catalog)
        await cursor.mark_delete(0)


async def unread_offsets(stores):
    async with library.open(metadata=stores.metadata, storage=stores.storage) as catalog:
        cursor = await audit(catalog)
        return [record.offset async for record in cursor]


@pytest.mark.parametrize("into", ["sqlite", "postgresql"])
def test_everything_returns_in_an_empty_database_of_either_kind(stores, postgres, tmp_path, into):
    with ThreadBroker(stores) as broker:
        connect = {"bootstrap.servers": broker.address}
        admin = AdminClient(connect)
        topic = NewTopic("orders", 2, config={"retention.ms": "123456789"})
        admin.create_topics([topic])["orders"].result(DEADLINE)
        schema = Schema('"string"', "AVRO")
        schema_id = SchemaRegistryClient({"url": f"{broker.url}/registry"}).register_schema(
            "orders-value", schema
        )
        producer = Producer({**connect, "transactional.id": "t"})
        consumer = Consumer({**connect, "group.id": "readers"})
        producer.init_transactions(DEADLINE)
        for value, end in ((b"a", "commit"), (b"x", "abort"), (b"b", "commit"), (b"open", "")):
            producer.begin_transaction()
            producer.produce("orders", value, partition=0)
            offsets = [TopicPartition("orders", 0, len(value))]
            producer.send_offsets_to_transaction(offsets, consumer.consumer_group_metadata())
            assert producer.flush(DEADLINE) == 0
            if end:
                getattr(producer, f"{end}_transaction")(DEADLINE)
            if value == b"a":
                broker.run(compact)
        consumer.close()
        asyncio.run(acknowledge_one(stores))
    before = asyncio.run(rows_of(stores))

    url = postgres.new_database() if into == "postgresql" else f"sqlite:///{tmp_path}/new.db"
    new = dataclasses.replace(stores, metadata=url)
    shown = lakestream(new, "recover")
    assert (shown.returncode, "nothing was changed" in shown.stderr) == (1, True)
    assert "partitions: 2, index entries: 3, groups: 1, schemas: 1" in shown.stdout
    done = lakestream(new, "recover", "--yes")
    assert done.returncode == 0 and done.stdout.startswith(shown.stdout)
    assert "orders partition 0 (log 1): exact below offset 4" in done.stdout
    assert "nothing to recover" in lakestream(new, "recover").stdout

    after = asyncio.run(rows_of(new))
    for name in ("open_ranges", "staged_offsets"):
        assert (len(before.pop(name)), after.pop(name)) == (1, {})
    del before["log_index"][1, 4]
    assert {n: after[n] for n in after.keys() - MOVED} == {
        n: before[n] for n in before.keys() - MOVED
    }
    assert asyncio.run(unread_offsets(new)) == [2]
    with ThreadBroker(new) as broker:
        connect = {"bootstrap.servers": broker.address}
        admin = AdminClient(connect)
        [config] = admin.describe_configs([ConfigResource("topic", "orders")]).values()
        assert config.result(DEADLINE)["retention.ms"].value == "123456789"
        assert consume(broker.address, "orders", 2, offsets={0: 0}) == [b"a", b"b"]
        with contextlib.closing(Consumer({**connect, "group.id": "readers"})) as consumer:
            assert consumer.committed([TopicPartition("orders", 0)], DEADLINE)[0].offset == 1
        registry = SchemaRegistryClient({"url": f"{broker.url}/registry"})
        assert registry.get_schema(schema_id).schema_str == '"string"'


async def test_a_backup_from_before_gc_ran_is_rolled_forward(stores, postgres):
    values = [b"%d" % n for n in range(6)]
    async with stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, values[0])
        restored = await asyncio.to_thread(backup, stores, postgres)
        for value in values[1:]:
            await append(engine, log_id, value)
            await compact(engine)
            assert await collector_of(engine).collect(0)
            await engine.checkpoints.take(engine.metadata.shipped)
    with pytest.raises(errors.StoresNotPaired, match="lakestream recover"):
        await opens(restored)
    await recovered(restored)
    async with restored.open() as engine:
        await append(engine, log_id, b"next")
        assert await read_all(engine, log_id) == [*enumerate([*values, b"next"])]
        assert (await damage(engine), await verify_journal(engine, deep=True)) == ([], None)


async def test_a_database_that_lacks_one_cursor_is_noticed_and_gets_it(stores, postgres):
    async with stores.open() as engine:
        stream = await engine.catalog.edit(lambda draft: draft.create_topic("default", "orders"))
        await append(engine, stream.log_ids[0], b"a", b"b")
    restored, marker = (
        await asyncio.to_thread(backup, stores, postgres),
        await read_marker(engine.objects),
    )
    await acknowledge_one(stores)
    assert await read_marker(engine.objects) == marker
    with pytest.raises(errors.BehindTheJournal, match=r"lacks cut \d+ .* `lakestream recover`"):
        await opens(restored)
    await recovered(restored)
    assert await unread_offsets(restored) == [1]


async def lost_and_recovered(stores):
    for file in folder_of(stores.storage).parent.glob("metadata.db*"):
        file.unlink()
    return await recovered(stores)


@pytest.mark.parametrize("policy", [{}, UPSERT], ids=["append", "upsert"])
async def test_a_table_goes_on_with_no_row_doubled_or_missing(
    harness,  # noqa: F811
    embedded_stores,
    tmp_path,
    policy,
):
    """The journal has the second record, but not that the table has it; and lacks the third."""
    async with embedded_stores.open() as engine, Lake.open(engine, harness, tmp_path) as lake:
        await lake.declare(config={"lakestream.profile": "Standard"}, **policy)
        await lake.deliver({"id": 1})
        await lake.produce({"id": 2})
        run = lake.materializer._attempt.run

        async def attempt_beside_an_append(*arguments):
            engine.shipper._until_due = lambda _: 1 if not engine.shipper._waiting else 0
            await lake.produce({"id": 3})
            return await run(*arguments)

        lake.materializer._attempt.run = attempt_beside_an_append
        await step_until_idle(engine, lake.materializer)
        stop_shipping(engine)
        await lake.produce({"id": 4})
        assert await lake.column("id") == [1, 2]
    assert (await lost_and_recovered(embedded_stores)).salvage.entries
    async with embedded_stores.open() as engine, Lake.open(engine, harness, tmp_path) as again:
        again.namespace = lake.namespace
        await again.deliver({"id": 5})
        assert await again.column("id") == [1, 2, 3, 4, 5]


async def test_a_table_that_is_ahead_of_the_cut_keeps_to_its_last_truncation(
    harness,  # noqa: F811
    embedded_stores,
    tmp_path,
):
    log = SourceLog()
    old, late, truncate, new = log.insert(1), log.insert(2), log.event("t"), log.insert(3)
    async with embedded_stores.open() as engine, Lake.open(engine, harness, tmp_path) as lake:
        await lake.declare(partitions=2, **DEBEZIUM)
        await lake.deliver(old)
        engine.shipper._until_due = lambda _: 0 if engine.shipper._waiting else 1
        await lake.deliver(truncate, new)
        stop_shipping(engine)
    await lost_and_recovered(embedded_stores)
    async with embedded_stores.open() as engine, Lake.open(engine, harness, tmp_path) as again:
        again.namespace = lake.namespace
        await again.deliver(late, partition=1)
        assert sorted(await again.by_id()) == [3]


@pytest.mark.parametrize("policy", [{}, UPSERT], ids=["append", "upsert"])
async def test_a_table_passes_the_gap_of_a_recovery_in_one_commit(
    iceberg_harness,  # noqa: F811
    embedded_stores,
    tmp_path,
    policy,
):
    place, write, blocks = (iceberg_harness, tmp_path), CommitLoop._write, []

    def write_once(loop, prepared, *rest):
        blocks.append(prepared.block)
        assert len(blocks) == 1
        write(loop, prepared, *rest)

    async with embedded_stores.open() as engine, Lake.open(engine, *place) as lake:
        await lake.declare(partitions=2, **policy)
        await lake.deliver({"id": 1})
    assert min((await lost_and_recovered(embedded_stores)).ends.values()) >= INLINE_LEAP
    async with embedded_stores.open() as engine, Lake.open(engine, *place) as again:
        again.namespace = lake.namespace
        with mock.patch.object(CommitLoop, "_write", write_once):
            await again.deliver({"id": 2})
        assert (await again.column("id"), len(blocks)) == ([1, 2], 1)


async def test_the_offsets_that_a_recovery_passes_do_not_forbid_a_tables_rebuild(
    iceberg_harness,  # noqa: F811
    embedded_stores,
    tmp_path,
):
    place = iceberg_harness, tmp_path
    async with embedded_stores.open() as engine, Lake.open(engine, *place) as lake:
        await lake.declare()
        await lake.deliver({"id": 1})
    assert (await lost_and_recovered(embedded_stores)).ends
    async with embedded_stores.open() as engine, Lake.open(engine, *place) as again:
        again.namespace = lake.namespace
        await again.deliver({"id": 2})
        await again.set_policy(rebuildToken="anew")
        await again.deliver()
        status = await again.status()
        assert (status.state, status.message) == ("RUNNING", "")
        assert await again.column("id") == [1, 2]


async def test_the_offsets_that_a_recovery_passes_hold_no_dead_letter_back(
    iceberg_harness,  # noqa: F811
    embedded_stores,
    tmp_path,
):
    place = iceberg_harness, tmp_path
    async with embedded_stores.open() as engine, Lake.open(engine, *place) as lake:
        await redrives.started(lake, redrives.UPSERT)
        await lake.deliver(redrives.row(1, redrives.DEAD))
    assert (await lost_and_recovered(embedded_stores)).ends
    async with embedded_stores.open() as engine, Lake.open(engine, *place) as again:
        again.namespace = lake.namespace
        await again.deliver(redrives.tombstone(0))
        assert await redrives.redriven(again, redrives.UPSERT) == (1, 0, 0)
        assert await again.column("id") == [1]


async def filled(stores, checkpoint_after=None):
    """Five records, each in a cut of its own. Gives the log, and the cuts."""
    async with stores.open() as engine:
        [log_id], cuts = await new_logs(engine, 1, AUTO), []
        for n in range(5):
            await append(engine, log_id, b"%d" % n)
            await engine.metadata.shipped()
            cuts.append((await engine.metadata.read(position.load)).cut)
            if n == checkpoint_after:
                await engine.checkpoints.take(engine.metadata.shipped)
    return log_id, cuts


def flip(path):
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)


def swap(path):
    shutil.copy(min(path.parent.iterdir()), path)


@pytest.mark.parametrize("place", [2, 4])
@pytest.mark.parametrize("harm", [os.unlink, flip, swap, lambda path: os.truncate(path, 150)])
async def test_a_damaged_segment_stops_the_rebuild_and_what_came_before_is_offered(
    embedded_stores, harm, place
):
    log_id, cuts = await filled(embedded_stores)
    key = journal.segment_key(cuts[place])
    harm(folder_of(embedded_stores.storage) / key)
    async with unpaired(embedded_stores) as engine:
        assert (await verify_journal(engine, deep=True)).key == key
        assert bool(await verify_journal(engine)) == (harm is os.unlink)
        marker = await read_marker(engine.objects)
    new = emptied(embedded_stores)
    with pytest.raises(JournalDamaged, match=f"{key}.* recover from the journal up to 20"):
        await recovered(new)
    assert await read_marker(engine.objects) == marker

    report = await recovered(new, skip_damage=True)
    assert f"any records from offset {place} on are lost" in "".join(report.lines())
    async with new.open() as engine:
        following = (await append(engine, log_id, b"next")).offset
    expected = [*((n, b"%d" % n) for n in range(place)), (following, b"next")]
    again = emptied(embedded_stores)
    await recovered(again)
    async with again.open() as engine:
        assert following > 4 and await read_all(engine, log_id) == expected


async def test_an_exact_recovery_s_gap_does_not_explain_that_of_a_later_loss(embedded_stores):
    log_id, _ = await filled(embedded_stores)
    new = emptied(embedded_stores)
    await recovered(new)
    async with new.open() as engine:
        assert await engine.metadata.scan(index.removed_from, log_id, 0) == 0
        start = (await append(engine, log_id, b"kept")).offset
        await engine.metadata.shipped()
        await engine.checkpoints.take(engine.shipper.wait)
        await append(engine, log_id, b"lost")
        await engine.metadata.shipped()
        cut = (await engine.metadata.read(position.load)).cut
    flip(folder_of(embedded_stores.storage) / journal.segment_key(cut))
    again = emptied(embedded_stores)
    await recovered(again, skip_damage=True)
    async with again.open() as engine:
        assert [value for _, value in await read_all(engine, log_id)][5:] == [b"kept"]
        end = (await engine.reader.bounds([log_id]))[log_id].end
        assert await engine.metadata.scan(index.removed_from, log_id, start) == end - start - 1


async def test_the_command_names_the_damage_and_the_flag(embedded_stores):
    _, cuts = await filled(embedded_stores)
    key = journal.segment_key(cuts[1])
    (folder_of(embedded_stores.storage) / key).unlink()
    checked = await asyncio.to_thread(lakestream, embedded_stores, "verify")
    refused = await asyncio.to_thread(lakestream, emptied(embedded_stores), "recover", "--yes")
    assert (checked.returncode, refused.returncode) == (1, 1)
    assert key in checked.stdout and key in refused.stderr and "--skip-damage" in refused.stderr


@pytest.mark.parametrize("lost", ["the newer checkpoint", "an older segment", "the marker"])
async def test_the_rebuild_does_without(embedded_stores, lost):
    log_id, cuts = await filled(embedded_stores, checkpoint_after=2)
    folder = folder_of(embedded_stores.storage)
    if lost == "the newer checkpoint":
        flip(max((folder / journal.CHECKPOINTS).iterdir()))
    else:
        (folder / (MARKER if lost == "the marker" else journal.segment_key(cuts[1]))).unlink()
    new = emptied(embedded_stores)
    with pytest.raises(errors.StoresNotPaired):
        await opens(new)
    await recovered(new)
    async with new.open() as engine:
        assert await read_all(engine, log_id) == [(n, b"%d" % n) for n in range(5)]


async def test_a_cut_that_a_frozen_process_still_uploads_is_included(embedded_stores):
    log_id, cuts = await filled(embedded_stores)
    folder, new = folder_of(embedded_stores.storage), emptied(embedded_stores)
    last = folder / journal.segment_key(cuts[-1])
    content = last.read_bytes()
    last.unlink()
    (folder / MARKER).unlink()
    async with unpaired(new) as engine:
        plan, write = await plan_recovery(engine), engine.metadata.write_bulk
        assert plan.source.rows.at.cut == cuts[-2]

        async def arrive_during_the_rebuild(*arguments):
            last.write_bytes(content)
            return await write(*arguments)

        engine.metadata.write_bulk = arrive_during_the_rebuild
        await recover(engine, plan)
    async with new.open() as engine:
        assert await read_all(engine, log_id) == [(n, b"%d" % n) for n in range(5)]


async def test_of_two_recoveries_on_one_database_the_later_finishes(embedded_stores):
    log_id, _ = await filled(embedded_stores)
    new = emptied(embedded_stores)
    async with unpaired(new) as engine:
        plan, write, calls = await plan_recovery(engine), engine.metadata.write_bulk, []

        async def overtaken(*arguments):
            calls.append(arguments)
            if len(calls) == 3:
                await recovered(new)
            return await write(*arguments)

        engine.metadata.write_bulk = overtaken
        with pytest.raises(errors.StoresNotPaired, match="another `lakestream recover`"):
            await recover(engine, plan)
    async with new.open() as engine:
        assert await read_all(engine, log_id) == [(n, b"%d" % n) for n in range(5)]
        assert (await read_marker(engine.objects)).generation == 1


@pytest.mark.parametrize("shipped", [True, False])
async def test_a_replica_that_lagged_issues_no_offset_again(embedded_stores, monkeypatch, shipped):
    """Only the first process knows what is missing, unless that was shipped. The second appends."""
    monkeypatch.setattr(failover, "PAUSE_SECONDS", 0 if shipped else 10)
    with Postgres() as primary, Proxies() as proxies:
        url, address = primary.new_database(), proxies.to(primary.port)
        url = url.replace(f":{primary.port}/", f":{address.port}/")
        stores = dataclasses.replace(embedded_stores, metadata=url)
        async with stores.open() as first, stores.open() as second:
            [log_id] = await new_logs(first, 1, AUTO)
            await second.catalog.refresh()
            await append(second, log_id, b"kept")
            await second.metadata.shipped()
            for engine in (first, second):
                engine.pairing._raise_watermark = mock.AsyncMock()
                if not shipped:
                    stop_shipping(engine)
            with await asyncio.to_thread(Standby, primary) as standby:
                standby.execute("SELECT pg_promote()")
                assert (await append(first, log_id, b"late")).offset == 1
                await first.metadata.shipped()
                address.lead_to(standby.port)
                with pytest.raises(errors.StoresNotPaired, match="lakestream recover"):
                    await append(second, log_id, b"other")
                assert ("lacks records" in str(await first.monitor.failure())) != shipped
                await recovered(stores)
                async with stores.open() as engine:
                    following = (await append(engine, log_id, b"next")).offset
                    late = [(1, b"late")] if shipped else []
                    expected = [(0, b"kept"), *late, (following, b"next")]
                    assert following > 1 and await read_all(engine, log_id) == expected


async def test_a_fresh_dump_that_takes_the_databases_name_issues_no_offset_again(
    embedded_stores, postgres, postgres_url, monkeypatch
):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 15)  # Or the append would read the marker first.
    stores = dataclasses.replace(embedded_stores, metadata=postgres_url)
    async with stores.open() as engine:
        [log_id] = await new_logs(engine, 1, AUTO)
        await append(engine, log_id, b"kept")
        engine.pairing._raise_watermark = mock.AsyncMock()
        stop_shipping(engine)
        copy = await asyncio.to_thread(restored_copy, stores, postgres)
        assert (await append(engine, log_id, b"late")).offset == 1
        postgres.drop_database(postgres_url)
        old, new = (each.metadata.rpartition("/")[2] for each in (copy, stores))
        postgres.execute(f"ALTER DATABASE {old} RENAME TO {new}")
        with pytest.raises(errors.StoresNotPaired, match="lakestream recover"):
            await append(engine, log_id, b"other")


async def test_a_copy_made_during_an_upload_is_behind_once_another_cut_follows(embedded_stores):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, AUTO)
        engine.pairing._raise_watermark = mock.AsyncMock()
        replace, copies = engine.objects.replace, []

        async def copied_meanwhile(key, *arguments):
            if key.startswith(journal.SEGMENTS) and not copies:
                copies.append(backup(embedded_stores))
            return await replace(key, *arguments)

        engine.objects.replace = copied_meanwhile
        for value in (b"in the copy", b"not in it"):
            await append(engine, log_id, value)
            await engine.metadata.shipped()
    async with unpaired(copies[0]) as engine:
        with pytest.raises(errors.BehindTheJournal):
            await engine.pairing.establish()


async def test_a_rebuild_ends_while_the_filled_tables_are_in_use(embedded_stores, postgres_url):
    """As by a backup, or by the autovacuum that a large rebuild sets off."""
    log_id, _ = await filled(embedded_stores)
    new = dataclasses.replace(embedded_stores, metadata=postgres_url)
    async with unpaired(new) as engine:
        plan, write = await plan_recovery(engine), engine.metadata.write_bulk
        with psycopg.connect(postgres_url) as reader:

            async def beside_a_reader(act, *arguments):
                if act is rebuild.finish:
                    reader.execute("SELECT count(*) FROM log_index")
                return await write(act, *arguments)

            engine.metadata.write_bulk = beside_a_reader
            await recover(engine, plan)
    async with new.open() as engine:
        assert await read_all(engine, log_id) == [(n, b"%d" % n) for n in range(5)]


async def test_the_dead_letter_topic_has_what_a_table_has_passed(iceberg):  # noqa: F811
    engine, failed = iceberg.engine, {"errorHandling": {"mode": "LOG", "dlqTopic": "rejects"}}
    await engine.catalog.edit(lambda draft: draft.create_topic(iceberg.namespace, "rejects", 1))
    await iceberg.declare(framework=failed)
    await iceberg.produce({"id": 1}, b"{bad")
    engine.shipper._until_due = lambda _: 0 if engine.shipper._waiting else 1
    write, in_the_bucket = CommitLoop._write, []

    def replay_and_write(*arguments):
        in_the_bucket.append(wait_on(loop, index_in_the_bucket()))
        write(*arguments)

    async def index_in_the_bucket():
        found = await replay.contents(engine.objects, 0)
        return (await replay.replay(engine.objects, found, unreported)).counts()["log_index"]

    loop = asyncio.get_running_loop()
    with mock.patch.object(CommitLoop, "_write", replay_and_write):
        await step_until_idle(engine, iceberg.materializer)
    assert in_the_bucket == [2]  # The records, and the letter.
