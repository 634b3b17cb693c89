"""An embedded cluster whose volume really fills, or whose files may not grow."""

import asyncio
import contextlib
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from lakestream import StreamCatalog
from lakestream.api.errors import StoreUnavailable
from lakestream.api.units import KIB, MIB
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.roles.gc import collector_of
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.programs import _go_without
from tests.support.stores import Stores
from tests.support.waiting import eventually

SIZE = 48 * MIB


def on_a_small_volume(folder, *command):
    mount = f'mount -t tmpfs -o size={SIZE} volume "$0" && exec "$@"'
    unshared = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, folder, *command]
    return subprocess.run(unshared, capture_output=True, text=True)


async def run_on_a_small_volume(folder, function, *args):
    if not shutil.which("unshare") or on_a_small_volume(folder, "true").returncode:
        _go_without("`unshare` cannot mount a file system here")
    script = (
        f"import asyncio, pathlib; from {__name__} import {function.__name__} as run;"
        f"asyncio.run(run(pathlib.Path({str(folder)!r}), *{args!r}))"
    )
    ran = await asyncio.to_thread(on_a_small_volume, folder, sys.executable, "-c", script)
    assert ran.returncode == 0, ran.stderr[-3000:]


def take_the_rest(folder):
    """As a Delta table does, which is written by another library."""
    with contextlib.suppress(OSError), open(folder / "table", "ab", buffering=0) as file:
        while True:
            file.write(bytes(4 * KIB))
    assert shutil.disk_usage(folder).free == 0


async def fill_and_free(folder, profile, paced):
    """`paced` waits for the journal, so that every batch can go inline, and is stored twice."""
    stores = Stores.embedded(folder)
    async with stores.open(append_timeout=2, flush_interval=0) as engine:
        [big] = await new_logs(engine, 1, {"lakestream.profile": profile}, "big")
        [small] = await new_logs(engine, topic="small")
        await append(engine, small, b"kept")
        count = 0
        with pytest.raises(StoreUnavailable, match="is full"):
            while True:
                await append(engine, big, os.urandom(120 * KIB))
                count += 1
                if paced and count % 4 == 0:
                    await engine.shipper.wait(at_once=True)
        assert count * 120 * KIB > SIZE / (4 if paced else 2)
        assert len(await read_all(engine, big)) == count
    take_the_rest(folder)
    async with stores.open() as engine:
        take_the_rest(folder)
        stream = engine.catalog.current.topics["big"]
        assert await StreamCatalog(engine).drop_stream(stream.full_name, purge=True)
        take_the_rest(folder)
        await collector_of(engine).collect(0)
        await eventually(lambda: shutil.disk_usage(folder).free > SIZE / 2)
        await append(engine, small, b"after")
        assert await read_all(engine, small) == [(0, b"kept"), (1, b"after")]


@pytest.mark.parametrize(
    ("profile", "paced"), [("Standard", False), ("LowLatency", False), ("LowLatency", True)]
)
async def test_a_full_volume_restarts_and_is_freed_by_deleting(tmp_path, profile, paced):
    await run_on_a_small_volume(tmp_path, fill_and_free, profile, paced)


async def free_in_order(folder, first):
    """Gives a deleted topic's bytes back, of which the journal and SQLite each have a copy."""
    async with Stores.embedded(folder).open(flush_interval=0) as engine:
        [big] = await new_logs(engine, 1, {"lakestream.profile": "LowLatency"}, "big")
        for _ in range(18):
            for _ in range(4):
                await append(engine, big, os.urandom(120 * KIB))
            await engine.shipper.wait(at_once=True)
        assert await engine.metadata.read(logs.inline_bytes) > 6 * MIB
        stream = engine.catalog.current.topics["big"]
        assert await StreamCatalog(engine).drop_stream(stream.full_name, purge=True)
        if first == "checkpoint":
            await engine.checkpoints.take(partial(engine.shipper.wait, at_once=True))
        with contextlib.closing(sqlite3.connect(folder / "metadata.db")) as other:
            await collector_of(engine).collect(0)
            if first == "reader":
                other.executescript("BEGIN; SELECT count(*) FROM logs")
                await eventually(lambda: engine.metadata.read(has_few_pages))
        await eventually(lambda: (folder / "metadata.db").stat().st_size < 4 * MIB)
        await eventually(lambda: size_of(folder / "objects") < 4 * MIB)


def has_few_pages(connection):
    return connection.exec_driver_sql("PRAGMA page_count").scalar() * 4 * KIB < 4 * MIB


def size_of(objects):
    total = 0
    for file in objects.glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


@pytest.mark.parametrize("first", ["gc", "checkpoint", "reader"])
async def test_a_tight_volume_gets_back_every_copy_of_a_deleted_topic(tmp_path, first):
    await run_on_a_small_volume(tmp_path, free_in_order, first)


async def fill_the_disk(folder, profile):
    """Runs in a process of its own, where no file may grow past a limit for a while."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    stores = Stores.embedded(folder)
    async with stores.open() as engine, stores.open(append_timeout=1) as impatient:
        [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile})
        await append(engine, log_id, b"before")
        await impatient.catalog.refresh()
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]))
        with pytest.raises(StoreUnavailable):
            await append(impatient, log_id, bytes(20_000))
        # Behind an upload that was given up, whose thread would otherwise find room after all.
        await asyncio.to_thread(resource.setrlimit, resource.RLIMIT_FSIZE, unlimited)
        await append(engine, log_id, b"after")


@pytest.mark.parametrize("profile", ["Standard", "LowLatency"])
async def test_a_full_disk_refuses_writes_and_loses_nothing(tmp_path, profile):
    script = (
        f"import asyncio, pathlib, sys; from {__name__} import fill_the_disk;"
        "asyncio.run(fill_the_disk(pathlib.Path(sys.argv[1]), sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, tmp_path, profile]
    ran = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    async with Stores.embedded(tmp_path).open() as engine:
        assert await read_all(engine, 1) == [(0, b"before"), (1, b"after")]
        assert len(await keys_in(engine, "wal")) == (2 if profile == "Standard" else 0)


async def test_room_is_kept_only_for_sqlite(stores, monkeypatch):
    calls = []

    async def keep_room(store):
        calls.append(store)

    monkeypatch.setattr(MetadataStore, "keep_room", keep_room)
    async with stores.open() as engine:
        await new_logs(engine)
        assert bool(calls) is not engine.metadata.is_postgresql
