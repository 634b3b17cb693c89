"""Recovering after a restore of the database, and finding damaged objects."""

import asyncio
import dataclasses
import os

import pytest

from lakestream.api import errors
from lakestream.api.logs import PartitionRead, is_pack
from lakestream.metadata import schema
from lakestream.objects import folder_of
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.values import SchemaSource, Subject
from lakestream.repair.plan import plan_recovery
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import MARKER
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.recovery import (
    SHORT_FENCE,
    backup,
    begin_as_released,
    lakestream,
    lose_journal,
    opens,
    recovered,
    unpaired,
)
from tests.support.wide import STANDARD, let_pass


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)


async def test_a_lost_marker_is_written_again_only_by_recovery(embedded_stores, tmp_path):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"x")
    (folder_of(embedded_stores.storage) / MARKER).unlink()
    fresh = dataclasses.replace(embedded_stores, metadata=f"sqlite:///{tmp_path}/new.db")
    for stores in (embedded_stores, fresh):
        with pytest.raises(errors.StoresNotPaired):
            await opens(stores)
    await recovered(embedded_stores)
    async with embedded_stores.open() as engine:
        assert await read_all(engine, log_id) == [(0, b"x")]


async def outlive_a_dump(stores, postgres):
    """Gives the restored stores, two logs, and the last offset, log id and producer id issued."""
    async with stores.open() as engine:
        kept, collected = await new_logs(engine, 2)
        await append(engine, kept, b"a", b"b")
        await compaction_of(engine).run()
        await append(engine, collected, b"only in a WAL object")
        restored = await asyncio.to_thread(backup, stores, postgres)
        await append(engine, kept, b"later", b"later")
        await compaction_of(engine).run()
        await collector_of(engine).collect(0)
        offset = (await append(engine, kept, b"later")).offset
        [log_id] = await new_logs(engine, topic="later")
        return restored, kept, collected, (offset, log_id, await engine.logs.new_producer_id())


async def recover_by_command(restored):
    """Gives the plan that the command shows."""
    shown = await asyncio.to_thread(lakestream, restored, "recover")
    assert (shown.returncode, "nothing was changed" in shown.stderr) == (1, True)
    done = await asyncio.to_thread(lakestream, restored, "recover", "--yes")
    assert done.stdout.startswith(shown.stdout) and done.returncode == 0
    return shown.stdout


async def goes_on(engine, log_id, issued, set_aside):
    offset, last_log_id, producer_id = issued
    before = await read_all(engine, log_id)
    following = (await append(engine, log_id, b"c")).offset
    assert following > offset
    assert (await new_logs(engine, topic="new"))[0] > last_log_id
    assert await engine.logs.new_producer_id() > producer_id
    await compaction_of(engine).run()
    await collector_of(engine).find_orphans(0)
    await collector_of(engine).collect(0)
    assert await read_all(engine, log_id) == [*before, (following, b"c")]
    assert len(await keys_in(engine, "set-aside")) == set_aside
    assert [damage async for damage in verify(engine, deep=True)] == []


async def test_a_pg_dump_is_restored_and_rolled_forward(server_stores, postgres):
    restored, kept, collected, issued = await outlive_a_dump(server_stores, postgres)
    stopped = await asyncio.to_thread(lakestream, restored, "gc", "--metrics-port=0")
    assert (stopped.returncode, stopped.stderr.count("\n")) == (1, 1)
    assert "run `lakestream recover`" in stopped.stderr
    plan = await recover_by_command(restored)
    assert "The database is behind the journal" in plan and "lost" not in plan

    async with restored.open() as engine:
        assert await read_all(engine, kept) == list(enumerate([b"a", b"b", *[b"later"] * 3]))
        assert await read_all(engine, collected) == [(0, b"only in a WAL object")]
        assert "later" in engine.catalog.current.topics
        await goes_on(engine, kept, issued, set_aside=0)


async def test_a_pg_dump_of_a_released_cluster_is_restored_and_recovered(server_stores, postgres):
    await begin_as_released(server_stores)
    restored, kept, collected, issued = await outlive_a_dump(server_stores, postgres)
    plan = await recover_by_command(restored)
    assert "orders partition 0 (log 1): the records from offset 2 on are lost" in plan
    assert "orders partition 1 (log 2), offsets 0 to 0: object wal/" in plan

    async with restored.open() as engine:
        assert await read_all(engine, kept) == [(0, b"a"), (1, b"b")]
        assert await read_all(engine, collected) == []
        assert "later" not in engine.catalog.current.topics
        await goes_on(engine, kept, issued, set_aside=3)


async def test_a_copy_that_lacks_nothing_is_fenced_from_its_original_when_asked(embedded_stores):
    await opens(embedded_stores)
    copy = backup(embedded_stores)
    asked = await asyncio.to_thread(lakestream, copy, "recover")
    assert (asked.returncode, "add --yes" in asked.stdout) == (0, True)
    await opens(embedded_stores)
    assert "Recovered" in (await asyncio.to_thread(lakestream, copy, "recover", "--yes")).stdout
    await opens(copy)
    with pytest.raises(errors.StoresNotPaired, match="fenced it off"):
        await opens(embedded_stores)


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize("profile_in_backup", ["Auto", "LowLatency", "Standard"])
async def test_recovery_passes_the_offsets_that_only_the_database_held(
    embedded_stores, profile_in_backup, has_journal
):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile_in_backup})
        [untouched] = await new_logs(engine, topic="other")
        await append(engine, log_id, b"kept")
        restored = backup(embedded_stores)
        if profile_in_backup == "Standard":
            inline = {"lakestream.profile": "LowLatency"}
            await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=inline))
            await append(engine, log_id, b"later", b"later")
            await compaction_of(engine).run()
        issued = (await append(engine, log_id, b"later")).offset
    if not has_journal:
        await lose_journal(restored)
    await recovered(restored, skip_damage=not has_journal)
    later = [(offset, b"later") for offset in range(1, issued + 1)] if has_journal else []
    async with restored.open() as engine:
        following = (await append(engine, log_id, b"new")).offset
        assert following > issued
        await compaction_of(engine).run()
        assert await read_all(engine, log_id) == [(0, b"kept"), *later, (following, b"new")]
        assert (await append(engine, untouched, b"first")).offset == 0


async def end_without_journal(restored, log_id):
    await lose_journal(restored)
    async with unpaired(restored) as engine:
        return (await plan_recovery(engine)).survey.ends[log_id]


@pytest.mark.parametrize("later_profile", ["LowLatency", "Standard"])
async def test_recovery_learns_a_logs_end_from_an_unknown_pack(embedded_stores, later_profile):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, STANDARD)
        await append(engine, log_id, b"kept")
        restored = backup(embedded_stores)
        later = {"lakestream.profile": later_profile}
        await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=later))
        await append(engine, log_id, b"lost", b"lost")
        await let_pass(engine, 61)
        await compaction_of(engine).run(600)
        assert [is_pack(entry.key) for entry in await engine.logs.entries(log_id)] == [True]
        for _ in range(5):
            issued = (await append(engine, log_id, b"lost")).offset
    end = await end_without_journal(restored, log_id)
    # Records that are also in a WAL object are not counted twice.
    assert end == issued + 1 if later_profile == "Standard" else end > issued


@pytest.mark.parametrize("profile_in_backup", ["Auto", "Standard"])
async def test_a_backup_from_before_gc_ran_reuses_no_inline_offset(
    embedded_stores, profile_in_backup
):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile_in_backup})
        restored = backup(embedded_stores)
        later = {"lakestream.profile": "Auto"}
        await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=later))
        await append(engine, log_id, b"lost", b"lost")
        await let_pass(engine, 61)
        for interval in (600, 0):
            await compaction_of(engine).run(interval)
        assert await collector_of(engine).collect(0) == 1
        issued = (await append(engine, log_id, b"lost")).offset
    end = await end_without_journal(restored, log_id)
    assert end > issued


async def register_a_schema(engine, _):
    registry = BuiltinRegistry(engine.metadata)
    candidate = await registry.candidate(SchemaSource("AVRO", '"string"'))
    await registry.register(Subject("orders-value", "shop"), candidate)


UNREPEATABLE = {
    "a producer id": lambda engine, _: engine.logs.new_producer_id(),
    "a schema id": register_a_schema,
    "a trim": lambda engine, log_id: engine.logs.trim(log_id, 1),
    "a fence": lambda engine, log_id: engine.logs.fence(log_id),
}


@pytest.mark.parametrize("lost", UNREPEATABLE)
async def test_a_restore_is_noticed_although_it_loses_no_record(embedded_stores, lost):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"x")
    restored = backup(embedded_stores)
    await opens(embedded_stores)
    await opens(restored)
    async with embedded_stores.open() as engine:
        await UNREPEATABLE[lost](engine, log_id)
    with pytest.raises(errors.StoresNotPaired, match="as after a restore"):
        await opens(restored)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 20 if path.suffix else -10] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("harm", [flip, os.unlink, lambda path: os.truncate(path, 30)])
async def test_a_damaged_object_fails_its_own_range_by_name(embedded_stores, compacted, harm):
    async with embedded_stores.open() as engine:
        log_id, neighbour = await new_logs(engine, 2)
        for value in (b"a", b"b", b"c"):
            await append(engine, log_id, value)
            if compacted:
                await compaction_of(engine).run()
        await append(engine, neighbour, b"n")
        key = (await engine.logs.entries(log_id))[1].key
    harm(folder_of(embedded_stores.storage) / key)

    async with embedded_stores.open() as engine:
        await compaction_of(engine).run()
        reads = [PartitionRead(log_id, offset, 10_000) for offset in range(3)]
        before, inside, after = await engine.reader.fetch(reads, 100_000)
        assert (before.next_offset, before.error, after.next_offset) == (1, None, 3)
        assert (inside.batches, inside.error.key) == (b"", key)
        assert (await engine.reader.bounds([neighbour]))[neighbour].compacted == 1
        found = [(d.log_id, d.start, d.end, d.key) async for d in verify(engine, deep=True)]
        assert found == [(log_id, 1, 2, key)]


async def test_verify_names_the_partition_the_offsets_and_the_object(embedded_stores):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"a", b"b")
        [key] = await keys_in(engine, "wal")
    flip(folder_of(embedded_stores.storage) / key)
    assert (await asyncio.to_thread(lakestream, embedded_stores, "verify")).returncode == 0
    deep = await asyncio.to_thread(lakestream, embedded_stores, "verify", "--deep")
    assert deep.returncode == 1
    assert deep.stdout.startswith(f"orders partition 0 (log 1), offsets 0 to 1: object {key} fails")


async def test_verify_finds_ranges_that_overlap(embedded_engine):
    [log_id] = await new_logs(embedded_engine)
    for _ in range(2):
        await append(embedded_engine, log_id, b"a", b"b")
    stretch = schema.log_index.update().where(schema.log_index.c.start_offset == 2)
    await embedded_engine.metadata.write(
        lambda c: c.execute(stretch.values(start_offset=1)), watermark=False
    )
    [damage] = [damage async for damage in verify(embedded_engine)]
    assert (damage.start, damage.end, "overlaps" in damage.cause) == (1, 4, True)
