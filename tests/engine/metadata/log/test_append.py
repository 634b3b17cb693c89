"""A commit takes few round trips, is never misled by what its process remembers, and stays flat."""

import asyncio
import contextlib
import functools
import subprocess
import threading
from unittest import mock

import psycopg
import pytest
import sqlalchemy as sa

from lakestream.api.errors import StoresNotPaired, StoreUnavailable
from lakestream.api.idempotence import AppendStatus
from lakestream.api.logs import LogState
from lakestream.metadata import dialect
from lakestream.metadata.cluster import identity
from lakestream.metadata.log import append_postgresql, index, objects, producers, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.metadata.transactions import LIMITS, CommitConnection
from tests.support.committing import Writer, buffers, held_snapshot, lone_store
from tests.support.waiting import eventually


@pytest.fixture
async def store(postgres_url):
    """With the logs 1 to 3, and a far one."""
    async with contextlib.aclosing(MetadataStore(postgres_url)) as first:
        await first.write(identity.initialise, "cluster", watermark=False)
        await first.write(logs.create, [1, 2, 3, 10_000_000], watermark=False)
    async with lone_store(postgres_url) as opened:
        yield opened


@pytest.fixture
def trips(monkeypatch):
    """Grows with each round trip of a commit."""
    sent, exchange = [], CommitConnection.exchange

    def counted(through, *arguments, **options):
        sent.append(arguments[0])
        return exchange(through, *arguments, **options)

    monkeypatch.setattr(CommitConnection, "exchange", counted)
    return sent


def run(store, statement):
    with psycopg.connect(store.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


def restoring(postgres, url, ending=b"COMMIT"):
    """A psql that replaces the tables with a dump of them, in one transaction."""
    script = subprocess.check_output([postgres.bin / "pg_dump", "--clean", url])
    psql = [postgres.bin / "psql", "-q", "-v", "ON_ERROR_STOP=1", url]
    restore = subprocess.Popen(psql, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    restore.stdin.write(b"BEGIN;\n%b%b;\n" % (script, ending))
    restore.stdin.flush()
    return restore


async def test_round_trips(store, trips):
    async def count(writer):
        trips.clear()
        await writer.append([1, 2])
        return len(trips)

    async with lone_store(store.url) as elsewhere:
        here, there = Writer(store), Writer(elsewhere, producer=8)
        assert [await count(here) for _ in range(3)] == [4, 1, 1]
        assert await count(Writer(store, producer=9)) == 1
        # One wrong guess for each, and no more while they take turns.
        assert [await count(each) for each in (there, here) * 3] == [4, 5, 5, 4, 4, 4]
        assert [await count(here) for _ in range(2)] == [4, 1]


async def test_a_commit_that_fails_leaves_no_record_in_the_servers_log(store, postgres):
    writer = Writer(store, data=b"a secret")
    await writer.append([1])
    run(
        store,
        "ALTER TABLE log_index ADD CONSTRAINT one_only CHECK (end_offset / (2 - end_offset) > 0)",
    )
    with pytest.raises(sa.exc.DataError):
        await writer.append([1])
    logged = postgres.log()
    assert "STATEMENT:  SELECT lakestream_append" in logged
    assert "a secret" not in logged and b"a secret".hex() not in logged


@pytest.mark.parametrize("call", ["a right guess", "a locked commit", "a write", "a poll"])
async def test_tables_restored_under_an_open_connection_count_as_a_new_server(
    store, postgres, call
):
    writer = Writer(store)
    await writer.append([1])
    store.check_server = mock.AsyncMock(side_effect=StoreUnavailable("not admitted"))
    await writer.append([1])
    with restoring(postgres, store.url) as restore:
        restore.communicate()
    assert restore.returncode == 0
    act = {
        "a right guess": lambda: Writer(store, producer=8).append([1]),
        "a locked commit": lambda: Writer(store, producer=8).append([2]),
        "a write": lambda: store.write(logs.create, [4], watermark=False),
        "a poll": store.read_cluster,
    }[call]
    state = "SELECT count(*), sum(end_offset) FROM logs"
    with pytest.raises(StoreUnavailable, match="not admitted"):
        await act()
    assert run(store, state) == [(4, 2)]
    store.check_server.side_effect = None
    await act()
    assert (run(store, state) == [(4, 2)]) == (call == "a poll")


@pytest.mark.parametrize("log_id", [1, 2], ids=["a right guess", "a locked commit"])
async def test_a_commit_that_waited_for_a_restore_meets_a_new_server(store, postgres, log_id):
    await Writer(store).append([1])
    store.check_server = mock.AsyncMock(side_effect=StoreUnavailable("not admitted"))
    sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND "
    with restoring(postgres, store.url, b"SELECT 'restored'") as restore:
        await eventually(lambda: run(store, sessions + "query LIKE 'SELECT ''restored%'"))
        appending = asyncio.create_task(Writer(store, producer=8).append([log_id]))
        await eventually(lambda: run(store, sessions + "wait_event_type = 'Lock'"))
        restore.stdin.write(b"COMMIT;\n")
    with pytest.raises(StoreUnavailable, match="not admitted"):
        await appending
    assert run(store, "SELECT sum(end_offset) FROM logs") == [(1,)]


async def test_a_guess_leaves_the_counters_that_others_changed(store, trips):
    writer = Writer(store, data=b"four")
    await writer.append([1])
    run(store, "UPDATE logs SET waiting_bytes = 0, inline_bytes = 0, waiting_since = 0")
    trips.clear()
    before = await store.read(dialect.now_ms)
    [outcome] = await writer.send(writer.batch([1]))
    assert before - 1 <= outcome.append_time <= await store.read(dialect.now_ms) + 1
    row = (await store.read(logs.load, [1]))[1]
    assert (len(trips), row.end_offset, row.appended_bytes) == (1, 2, 8)
    assert (row.waiting_bytes, row.inline_bytes, row.waiting_since) == (4, 4, outcome.append_time)


async def test_a_wrong_guess_decides_nothing(store):
    writer, write = Writer(store), functools.partial(store.write, watermark=False)
    await writer.append([1, 2, 3])

    async def outcome(log_id):
        [only] = await writer.send(writer.batch([log_id]))
        return only

    await write(functools.partial(trim.trim, erase=False), 1, 1)
    assert (await outcome(1)).log_start == 1
    await write(logs.close, [1], LogState.FENCED)
    assert (await outcome(1)).status == AppendStatus.FENCED
    run(store, "DELETE FROM logs WHERE id = 2")
    assert (await outcome(2)).status == AppendStatus.DROPPED

    writer.batch([3])
    assert (await outcome(3)).status == AppendStatus.GAP
    await write(producers.outdate, [])
    assert (await outcome(3)).status == AppendStatus.UNKNOWN_PRODUCER
    run(store, "DELETE FROM producers")
    assert await Writer(store).append([3]) == [1]
    # A producer that this process has forgotten is not a new one.
    append_postgresql._MEMORIES[store._pool].producers.clear()
    [again] = await writer.send(Writer(store).batch([3]))
    assert again[:2] == (AppendStatus.DUPLICATE, 1)

    key = f"wal/{objects.new_name(await store.read(dialect.now_ms))}"
    await write(objects.tombstone_orphans, [key])
    [refused] = await writer.send(Writer(store, producer=8).batch([3], key))
    assert refused.status == AppendStatus.OBJECT_REFUSED
    assert [entry.end for entry in await store.read(index.between, 3)] == [1, 2]


async def test_a_commit_that_is_sent_again_is_stored_once(store):
    writer = Writer(store)
    await writer.append([1])
    batch = [append._replace(sequence=None) for append in writer.batch([1])]
    first = await writer.send(batch)
    assert await writer.send(batch, number=2) == first
    await writer.send(batch)
    with pytest.raises(StoreUnavailable, match="overtaken"):
        await writer.send(batch, number=2)
    assert run(store, "SELECT end_offset FROM logs WHERE id = 1") == [(3,)]


@pytest.mark.parametrize("change", ["cluster_id = 'other'", "watermark = -1"])
async def test_a_guess_checks_the_identity(store, change):
    writer = Writer(store)
    await writer.append([1])
    run(store, f"UPDATE cluster SET {change}")
    with pytest.raises(StoresNotPaired):
        await writer.append([1])
    assert run(store, "SELECT count(*) FROM log_index") == [(1,)]


async def test_the_time_is_the_databases(store, trips, monkeypatch):
    writer, real = Writer(store), append_postgresql.time.time
    await writer.append([1])
    monkeypatch.setattr(append_postgresql.time, "time", lambda: real() + 3600)
    for expected_trips in (5, 1):
        trips.clear()
        [outcome] = await writer.send(writer.batch([1]))
        assert outcome.append_time <= await store.read(dialect.now_ms) + 20
        assert len(trips) == expected_trips


async def test_both_ways_are_durable_whatever_the_default(store, trips):
    run(
        store,
        """
        CREATE FUNCTION check_setting() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            ASSERT current_setting('synchronous_commit') = 'on'; RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON log_index INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION check_setting()
        """,
    )
    async with lone_store(f"{store.url}?options=-csynchronous_commit%3Doff") as hasty:
        writer = Writer(hasty)
        assert [await writer.append([1]) for _ in range(2)] == [[0], [1]]
    assert len(trips) == 5


async def test_a_process_that_freezes_with_the_locks_loses_them(store, monkeypatch):
    write, thawed = append_postgresql.write, threading.Event()

    def frozen_once(*arguments):
        monkeypatch.setattr(append_postgresql, "write", write)
        assert thawed.wait(60)
        write(*arguments)

    monkeypatch.setattr(append_postgresql, "write", frozen_once)
    monkeypatch.setitem(LIMITS, "commit", (60, 4))
    frozen = asyncio.create_task(Writer(store).append([1]))
    await eventually(lambda: append_postgresql.write is write)
    assert await Writer(store, producer=8).append([1]) == [0]
    thawed.set()
    assert await frozen == [1]


async def test_processes_that_share_logs_issue_each_offset_once(store):
    async def fill(number):
        async with lone_store(store.url) as own:
            writer, order = Writer(own, producer=number), [[1, 2, 3], [3, 2, 1], [2]][number]
            return [(await writer.append(order))[order.index(2)] for _ in range(60)]

    offsets = await asyncio.gather(*map(fill, range(3)))
    assert sorted(offset for each in offsets for offset in each) == list(range(180))
    counts = "SELECT count(*) FROM producers UNION ALL SELECT count(*) FROM writers"
    assert run(store, counts) == [(7,), (3,)]


async def test_a_row_that_changes_during_the_wait_for_its_lock_is_read_anew(store):
    with psycopg.connect(store.url) as other:
        other.execute("UPDATE logs SET end_offset = 5 WHERE id = 2")
        locking = asyncio.create_task(store.write(logs.lock, [3, 2, 1, 4], watermark=False))
        appending = asyncio.create_task(Writer(store).append([2]))
        waits = "SELECT count(*) FROM pg_locks WHERE NOT granted"
        await eventually(lambda: run(store, waits) == [(2,)])
    rows = await locking
    assert (list(rows), await appending) == ([1, 2, 3], [5])
    assert rows[2].end_offset in (5, 6)


@pytest.mark.parametrize(("width", "analyzed"), [(100, False), (30, True), (1, True)])
async def test_a_held_snapshot_does_not_make_anything_dearer(store, width, analyzed):
    log_ids = list(range(10, 10 + width))
    await store.write(logs.create, log_ids, watermark=False)
    writer = Writer(store)

    def touch(connection):
        logs.save(connection, logs.lock(connection, log_ids).values(), "state")

    async def locking():
        append_postgresql._MEMORIES.clear()
        await writer.append(log_ids)

    calls = {
        "guessing": lambda: writer.append(log_ids),
        "locking": locking,
        "load": lambda: store.read(logs.load, log_ids),
        "save": lambda: store.write(touch, watermark=False),
    }

    async def costs():
        if analyzed:
            run(store, "ANALYZE")
        return {name: await buffers(store, call) for name, call in calls.items()}

    with held_snapshot(store.url):
        for _ in range(10):
            await writer.append(log_ids)
        early = await costs()
        for _ in range(max(150, 1000 // width)):
            await writer.append(log_ids)
        late = await costs()
        assert all(late[name] <= 2 * early[name] for name in calls), (early, late)
        for scan in (logs.load, logs.waiting, logs.unmerged, logs.inline_backlog):
            assert await buffers(store, functools.partial(store.read, scan)) < 4 * width + 50
        every = await store.read(logs.load)
        assert list(every) == [1, 2, 3, *log_ids, 10_000_000]
        assert {every[log_id].end_offset for log_id in log_ids} == {writer.number}
        assert list(await store.read(logs.waiting)) == log_ids
        assert list(await store.read(logs.unmaterialized, [1, *log_ids])) == log_ids
        assert (await store.read(logs.inline_backlog))[0] == writer.number * len(log_ids)
