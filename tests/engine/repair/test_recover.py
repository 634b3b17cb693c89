"""Recovering after a restore of the database, and finding damaged objects."""

import asyncio
import contextlib
import dataclasses
import os
import sqlite3
import subprocess
import sys

import pytest

from lakestream.api import errors
from lakestream.api.logs import PartitionRead, is_pack
from lakestream.metadata import schema
from lakestream.objects import folder_of
from lakestream.registry.builtin import BuiltinRegistry
from lakestream.registry.values import SchemaSource, Subject
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import recover
from lakestream.repair.stores import open_unpaired
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import MARKER
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.programs import program
from tests.support.wide import STANDARD, let_pass

SHORT_FENCE = 1
# The `lakestream` command, with the same short fence timeout as these tests.
_MAIN = f"""
from lakestream.storage.cluster import fence
from lakestream_operator.cli.main import main
fence.FENCE_TIMEOUT = {SHORT_FENCE}
main()
"""


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)


def lakestream(stores, *arguments):
    variables = {"LAKESTREAM_METADATA": stores.metadata, "LAKESTREAM_STORAGE": stores.storage}
    return subprocess.run(
        [sys.executable, "-c", _MAIN, *arguments],
        env=os.environ | stores.environment | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )


async def opens(stores):
    async with stores.open() as engine:
        return engine.cluster_id


async def test_a_lost_marker_is_written_again_only_by_recovery(embedded_stores, tmp_path):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"x")
    (folder_of(embedded_stores.storage) / MARKER).unlink()
    fresh = dataclasses.replace(embedded_stores, metadata=f"sqlite:///{tmp_path}/new.db")
    for stores in (embedded_stores, fresh):
        with pytest.raises(errors.StoresNotPaired):
            await opens(stores)
    urls = {"metadata": embedded_stores.metadata, "storage": embedded_stores.storage}
    async with open_unpaired(**urls) as engine:
        await recover(engine, await plan_recovery(engine))
    async with embedded_stores.open() as engine:
        assert await read_all(engine, log_id) == [(0, b"x")]


async def test_a_pg_dump_is_restored_and_recovered(server_stores, postgres):
    async with server_stores.open() as engine:
        kept, collected = await new_logs(engine, 2)
        await append(engine, kept, b"a", b"b")
        await compaction_of(engine).run()
        await append(engine, collected, b"only in a WAL object")
        tools = program("postgres").parent
        dump = await asyncio.to_thread(
            subprocess.check_output, [tools / "pg_dump", "-Fc", server_stores.metadata]
        )
        await append(engine, kept, b"lost", b"lost")
        await compaction_of(engine).run()
        await collector_of(engine).collect(0)
        issued = (await append(engine, kept, b"lost")).offset
        [forgotten] = await new_logs(engine, topic="later")
        producer_id = await engine.logs.new_producer_id()
    restored = dataclasses.replace(server_stores, metadata=postgres.new_database())
    await asyncio.to_thread(
        subprocess.run, [tools / "pg_restore", "-d", restored.metadata], input=dump, check=True
    )

    stopped = await asyncio.to_thread(lakestream, restored, "gc", "--metrics-port=0")
    assert (stopped.returncode, stopped.stderr.count("\n")) == (1, 1)
    assert "run `lakestream recover`" in stopped.stderr
    shown = await asyncio.to_thread(lakestream, restored, "recover")
    assert (shown.returncode, "nothing was changed" in shown.stderr) == (1, True)
    assert "orders partition 0 (log 1): the records from offset 2 on are lost" in shown.stdout
    assert "orders partition 1 (log 2), offsets 0 to 0: object wal/" in shown.stdout
    done = await asyncio.to_thread(lakestream, restored, "recover", "--yes")
    assert done.stdout.startswith(shown.stdout) and done.returncode == 0

    async with restored.open() as engine:
        assert await read_all(engine, kept) == [(0, b"a"), (1, b"b")]
        assert await read_all(engine, collected) == []
        following = (await append(engine, kept, b"c")).offset
        assert following > issued
        assert (await new_logs(engine, topic="later"))[0] > forgotten
        assert await engine.logs.new_producer_id() > producer_id
        await compaction_of(engine).run()
        await collector_of(engine).find_orphans(0)
        await collector_of(engine).collect(0)
        assert await read_all(engine, kept) == [(0, b"a"), (1, b"b"), (following, b"c")]
        assert len(await keys_in(engine, "set-aside")) == 3
        assert [damage async for damage in verify(engine, deep=True)] == []


async def test_a_copy_that_lacks_nothing_is_fenced_from_its_original_when_asked(
    embedded_stores, tmp_path
):
    await opens(embedded_stores)
    copy = backup(embedded_stores, tmp_path / "copy.db")
    asked = await asyncio.to_thread(lakestream, copy, "recover")
    assert (asked.returncode, "add --yes" in asked.stdout) == (0, True)
    await opens(embedded_stores)
    assert "Recovered" in (await asyncio.to_thread(lakestream, copy, "recover", "--yes")).stdout
    await opens(copy)
    with pytest.raises(errors.StoresNotPaired, match="fenced it off"):
        await opens(embedded_stores)


def backup(stores, path):
    """The stores as they will be once the database is restored from a copy made now."""
    source = sqlite3.connect(stores.metadata.removeprefix("sqlite:///"))
    with contextlib.closing(source), contextlib.closing(sqlite3.connect(path)) as copy:
        source.backup(copy)
    return dataclasses.replace(stores, metadata=f"sqlite:///{path}")


@pytest.mark.parametrize("profile_in_backup", ["Auto", "LowLatency", "Standard"])
async def test_recovery_passes_the_offsets_that_only_the_database_held(
    embedded_stores, tmp_path, profile_in_backup
):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile_in_backup})
        [untouched] = await new_logs(engine, topic="other")
        await append(engine, log_id, b"kept")
        restored = backup(embedded_stores, tmp_path / "backup.db")
        if profile_in_backup == "Standard":
            inline = {"lakestream.profile": "LowLatency"}
            await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=inline))
            await append(engine, log_id, b"lost", b"lost")
            await compaction_of(engine).run()
        issued = (await append(engine, log_id, b"lost")).offset
    async with open_unpaired(metadata=restored.metadata, storage=restored.storage) as engine:
        await recover(engine, await plan_recovery(engine))
    async with restored.open() as engine:
        following = (await append(engine, log_id, b"new")).offset
        assert following > issued
        await compaction_of(engine).run()
        assert await read_all(engine, log_id) == [(0, b"kept"), (following, b"new")]
        assert (await append(engine, untouched, b"first")).offset == 0


@pytest.mark.parametrize("later_profile", ["LowLatency", "Standard"])
async def test_recovery_learns_a_logs_end_from_an_unknown_pack(
    embedded_stores, tmp_path, later_profile
):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, STANDARD)
        await append(engine, log_id, b"kept")
        restored = backup(embedded_stores, tmp_path / "backup.db")
        later = {"lakestream.profile": later_profile}
        await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=later))
        await append(engine, log_id, b"lost", b"lost")
        await let_pass(engine, 61)
        await compaction_of(engine).run(600)
        assert [is_pack(entry.key) for entry in await engine.logs.entries(log_id)] == [True]
        for _ in range(5):
            issued = (await append(engine, log_id, b"lost")).offset
    async with open_unpaired(metadata=restored.metadata, storage=restored.storage) as engine:
        _, end = (await plan_recovery(engine)).moves[log_id]
    # Records that are also in a WAL object are not counted twice.
    assert end == issued + 1 if later_profile == "Standard" else end > issued


@pytest.mark.parametrize("profile_in_backup", ["Auto", "Standard"])
async def test_a_backup_from_before_gc_ran_reuses_no_inline_offset(
    embedded_stores, tmp_path, profile_in_backup
):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile_in_backup})
        restored = backup(embedded_stores, tmp_path / "backup.db")
        later = {"lakestream.profile": "Auto"}
        await engine.catalog.edit(lambda d: d.update_stream(d.topics["orders"], config=later))
        await append(engine, log_id, b"lost", b"lost")
        await let_pass(engine, 61)
        for interval in (600, 0):
            await compaction_of(engine).run(interval)
        assert await collector_of(engine).collect(0) == 1
        issued = (await append(engine, log_id, b"lost")).offset
    async with open_unpaired(metadata=restored.metadata, storage=restored.storage) as engine:
        _, end = (await plan_recovery(engine)).moves[log_id]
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
async def test_a_restore_is_noticed_although_it_loses_no_record(embedded_stores, tmp_path, lost):
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine)
        await append(engine, log_id, b"x")
    restored = backup(embedded_stores, tmp_path / "backup.db")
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
