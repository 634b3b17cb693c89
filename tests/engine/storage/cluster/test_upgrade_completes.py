"""A cluster of format 1 keeps the release's primary keys until nobody is likely to go back."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psycopg
import pytest
from msgspec.structs import replace

from lakestream.admin.journal import journal_status
from lakestream.api.errors import StoreUnavailable
from lakestream.metadata import primary_keys
from lakestream.metadata.cluster import formats, identity, processes
from lakestream.roles.broker import running_broker
from lakestream.roles.settings import BrokerSettings
from lakestream.storage.cluster import upgrade
from lakestream.storage.formats.journal import CHECKPOINTS
from tests.support.committing import held_snapshot
from tests.support.journal import differences_from_journal
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.recovery import begin_as_released
from tests.support.waiting import eventually

# What the release runs in each commit.
_RELEASED = "INSERT INTO logs (id) VALUES (1) ON CONFLICT (id) DO UPDATE SET id = excluded.id"


def pause_gc(engine, paused):
    return engine.catalog.edit(lambda d: d.set_settings(replace(d.settings, gc_paused=paused)))


async def of_format_1(embedded_stores, postgres_url, monkeypatch):
    stores = dataclasses.replace(embedded_stores, metadata=postgres_url)
    with monkeypatch.context() as patched:
        patched.setattr(identity, "FORMAT", 1)
        async with stores.open() as engine:
            return stores, *await new_logs(engine)


async def test_the_journal_begins_beside_a_backup_and_writers_that_lock_in_another_order(
    embedded_stores, postgres_url, monkeypatch
):
    stores, log_id = await of_format_1(embedded_stores, postgres_url, monkeypatch)
    done = threading.Event()

    def write():
        lock = "LOCK TABLE {} IN ROW EXCLUSIVE MODE;".format
        turn = lock("iceberg_pointers") + "SELECT pg_sleep(0.01);" + lock("logs")
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            while not done.is_set():
                connection.execute(turn)

    with ThreadPoolExecutor() as threads, psycopg.connect(postgres_url) as backup:
        writers = [threads.submit(write) for _ in range(3)]
        try:
            async with stores.open() as engine, stores.open():
                backup.execute("LOCK TABLE cluster, logs IN ACCESS SHARE MODE")
                await engine.metadata.write(formats.require, 2, watermark=True)
                await eventually(lambda: keys_in(engine, CHECKPOINTS))
                await append(engine, log_id, b"x")
                await engine.shipper.wait(at_once=True)
                assert await differences_from_journal(engine) == []
        finally:
            done.set()
    assert [writer.result() for writer in writers] == [None] * 3


async def test_the_format_rises_after_the_window_and_the_keys_after_a_backup(
    embedded_stores, postgres_url, monkeypatch
):
    stores, log_id = await of_format_1(embedded_stores, postgres_url, monkeypatch)
    async with stores.open() as engine:
        metadata, steps = engine.metadata, upgrade.Upgrade(engine.metadata, engine.catalog)

        async def step():
            await steps.step()
            await append(engine, log_id, b"x")
            row = await metadata.read(identity.load)
            return row.identity.format, await metadata.read(primary_keys.are_short)

        assert await step() == (1, True)
        steps._older_seen -= upgrade.ROLLBACK_WINDOW
        older = processes.Process("compactor", format=1)
        await metadata.write(processes.beat, "older", older, 600_000, watermark=False)
        assert await step() == (1, True)
        await metadata.write(processes.leave, "older", watermark=False)
        assert await step() == (1, True)  # It may only be restarting.
        with psycopg.connect(postgres_url) as connection:
            connection.execute(_RELEASED)

        steps._older_seen -= upgrade.ROLLBACK_WINDOW
        await pause_gc(engine, True)
        assert await step() == (1, True)
        assert "gc.paused" in (await journal_status(metadata)).message
        await pause_gc(engine, False)
        with held_snapshot(postgres_url):
            assert await step() == (2, True)
        assert await step() == (2, False)
        assert await read_all(engine, log_id) == [(offset, b"x") for offset in range(6)]
        with psycopg.connect(postgres_url) as connection, pytest.raises(psycopg.ProgrammingError):
            connection.execute(_RELEASED)


async def test_a_cluster_without_gc_begins_its_journal(embedded_stores, monkeypatch):
    await begin_as_released(embedded_stores)
    monkeypatch.setattr(upgrade, "STAND_IN_WINDOW", 0)
    async with embedded_stores.open() as engine:
        assert not await keys_in(engine, CHECKPOINTS)
        settings = BrokerSettings(host="127.0.0.1", kafka_port=0, http_port=0)
        async with running_broker(engine, settings):
            await eventually(lambda: keys_in(engine, CHECKPOINTS))


async def test_an_outage_of_the_database_starts_the_window_again(embedded_stores):
    await begin_as_released(embedded_stores)
    async with embedded_stores.open() as engine:
        steps = upgrade.Upgrade(engine.metadata, engine.catalog)
        steps._older_seen -= upgrade.ROLLBACK_WINDOW
        down = mock.patch.object(processes, "live", side_effect=StoreUnavailable("down"))
        with down, pytest.raises(StoreUnavailable):
            await steps.step()
        await steps.step()
        assert (await engine.metadata.read_cluster()).identity.format == 1
