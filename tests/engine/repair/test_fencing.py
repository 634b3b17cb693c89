"""A recovery on a second database, while processes still use the first."""

import asyncio
import contextlib
import itertools
import threading
from unittest import mock

import pytest
from confluent_kafka import Consumer, TopicPartition

from lakestream.api.errors import LakestreamError, StoresNotPaired, StoreUnavailable
from lakestream.api.idempotence import AppendStatus
from lakestream.kafka.wire.errors import Code
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import recover
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import MARKER, read_marker
from lakestream.storage.formats.checked_json import write_document
from tests.support.batches import client_batch
from tests.support.brokers import ThreadBroker
from tests.support.databases import restored_copy
from tests.support.lifecycle import compact, damage
from tests.support.logs import append, keys_in, new_logs, read_all
from tests.support.recovery import SHORT_FENCE, begin_as_released, recovered, unpaired
from tests.support.waiting import eventually
from tests.support.wire import Wire

PROFILES = ["Standard", "LowLatency"]


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", SHORT_FENCE)


@pytest.fixture
def back_up(server_stores, postgres):
    return lambda: asyncio.to_thread(restored_copy, server_stores, postgres)


@pytest.fixture
def has_journal():
    return True


@pytest.fixture
async def old(server_stores, has_journal):
    if not has_journal:
        await begin_as_released(server_stores)
    async with server_stores.open(append_timeout=3) as engine:
        yield engine


async def one_record(engine, profile="Standard"):
    [log_id] = await new_logs(engine, 1, {"lakestream.profile": profile})
    await append(engine, log_id, b"kept")
    await engine.pairing.record_changes(at_once=True)
    return log_id


def hold(owner, method):
    """The next call waits, as in a frozen process, until the second event is set."""
    reached, wake, act = asyncio.Event(), asyncio.Event(), getattr(owner, method)

    async def held(*arguments):
        if method != "_call" or arguments[0] == "commit":
            reached.set()
            await wake.wait()
        return await act(*arguments)

    setattr(owner, method, held)
    return reached, wake


@pytest.mark.parametrize("has_journal", [True, False])
@pytest.mark.parametrize("profile", PROFILES)
async def test_what_a_busy_process_acknowledged_is_kept_or_passed(
    old, back_up, profile, has_journal
):
    log_id, acknowledged = await one_record(old, profile), {}
    second = await back_up()

    async def produce():
        with contextlib.suppress(LakestreamError):
            for value in (b"%d" % number for number in itertools.count()):
                acknowledged[(await append(old, log_id, value)).offset] = value

    await old.pairing.advance()
    producing = asyncio.create_task(produce())
    await eventually(lambda: acknowledged)
    await old.shipper.wait(at_once=True)
    report = await recovered(second)
    by_then = dict(acknowledged)
    await producing
    assert acknowledged == by_then
    assert "fenced it off" in str(await old.monitor.failure())
    exact_below = report.survey.logs[log_id].end_offset
    assert exact_below > 1 if has_journal else exact_below == 1
    async with second.open() as new:
        found = dict(await read_all(new, log_id))
        goes_on_at = (await append(new, log_id, b"new")).offset
    assert max(acknowledged) < goes_on_at == report.ends.get(log_id, exact_below)
    issued = {0: b"kept"} | acknowledged
    assert all(found.get(at) == (issued[at] if at < exact_below else None) for at in issued)
    if not has_journal:
        assert found == {0: b"kept"}
    elif profile == "Standard":
        assert [value for value in found.values() if value in issued.values()] == [*issued.values()]


@pytest.mark.parametrize("profile", PROFILES)
async def test_an_idle_process_acknowledges_and_deletes_nothing_more(
    old, server_stores, back_up, profile
):
    log_id = await one_record(old, profile)
    await old.objects.put("tables/file", b"")
    async with server_stores.open() as compactor:
        await recovered(await back_up(), of_a_copy=True)
        with pytest.raises(StoresNotPaired):
            await append(old, log_id, b"lost")
        with pytest.raises(StoresNotPaired):
            await compactor.objects.delete(["tables/file"])
    assert await keys_in(old, "tables") == ["tables/file"]


async def test_a_process_cut_off_from_the_bucket_acknowledges_nothing(old, back_up, monkeypatch):
    """It has just read the marker, so only the recovery's wait keeps it from going on."""
    monkeypatch.setattr(fence, "FENCE_TIMEOUT", 2)
    log_id = await one_record(old, "LowLatency")
    second = await back_up()
    await old.pairing.check_marker()

    async def unreachable(_):
        raise StoreUnavailable("cut off")

    old.objects.get_versioned = unreachable
    await recovered(second, of_a_copy=True)
    with pytest.raises(StoreUnavailable):
        await append(old, log_id, b"lost")


@pytest.mark.parametrize("has_journal", [True, False])
async def test_a_process_frozen_in_a_commit_does_not_acknowledge_it(old, back_up, has_journal):
    log_id = await one_record(old)
    second = await back_up()
    await old.pairing.advance()
    committing, wake = hold(old.metadata, "_call")
    _, wake_too = hold(old.objects, "get_versioned")
    wake_too.set()
    answer = append(old, log_id, b"lost")
    await committing.wait()
    wake_too.clear()
    report = await recovered(second)
    wake.set()
    await eventually(lambda: ends_at(old, log_id, 2))
    wake_too.set()
    with pytest.raises(LakestreamError):
        await answer
    salvaged = [(2, b"lost")] if has_journal else []
    assert report.ends == {log_id: 2 + len(salvaged)}
    async with second.open() as new:
        assert await read_all(new, log_id) == [(0, b"kept"), *salvaged]


async def ends_at(engine, log_id, end):
    return (await engine.reader.bounds([log_id]))[log_id].end == end


@pytest.mark.parametrize("has_journal", [True, False])
async def test_a_deletion_that_was_held_up_takes_nothing_from_the_new_side(old, back_up):
    log_id = await one_record(old)
    second, [key] = await back_up(), await keys_in(old, "wal")
    await compact(old)
    deleting, wake = hold(old.unfenced_objects, "delete")
    collecting = asyncio.create_task(collector_of(old).collect(0))
    await deleting.wait()
    report = await recovered(second)
    wake.set()
    await asyncio.gather(collecting, return_exceptions=True)
    async with second.open() as new:
        assert key not in await keys_in(new, "wal")
        assert (report.survey.missing, await damage(new)) == ([], [])
        assert await read_all(new, log_id) == [(0, b"kept")]


async def test_a_marker_that_was_held_up_does_not_take_the_fence_down(old, back_up):
    await one_record(old)
    second = await back_up()
    await old.pairing.advance()
    writing, wake = hold(old.objects, "replace")
    advancing = asyncio.create_task(old.pairing.advance())
    await writing.wait()
    await recovered(second)
    marker = await read_marker(old.objects)
    wake.set()
    with pytest.raises(StoresNotPaired):
        await advancing
    assert await read_marker(old.objects) == marker


@pytest.mark.parametrize("times", [1, None])
async def test_a_fence_that_is_overwritten_is_put_up_again_or_recovery_refuses(
    server_stores, back_up, times
):
    """The previous release sets no condition when it writes the marker."""
    async with server_stores.open() as engine:
        await one_record(engine)
        second = await back_up()
        await engine.pairing.advance()
    before, fences = await read_marker(engine.objects), itertools.count(1)
    async with unpaired(second) as new:
        replace = new.objects.replace

        async def overwritten(*arguments):
            replaced = await replace(*arguments)
            if times is None or next(fences) <= times:
                await write_document(new.objects, MARKER, before)
            return replaced

        new.objects.replace = overwritten
        recovering = recover(new, await plan_recovery(new))
        if times is None:
            with pytest.raises(StoresNotPaired, match="keeps overwriting"):
                await recovering
        else:
            await recovering
    with pytest.raises(StoresNotPaired):
        async with (second if times is None else server_stores).open():
            pass


async def test_readers_that_take_every_thread_do_not_hold_up_an_append(embedded_engine):
    log_id, done = await one_record(embedded_engine), threading.Event()
    reads = asyncio.gather(
        *(embedded_engine.metadata.read(lambda _: done.wait()) for _ in range(16))
    )
    try:
        await asyncio.sleep(fence.FENCE_TIMEOUT)
        assert (await append(embedded_engine, log_id, b"x")).offset == 1
    finally:
        done.set()
        await reads


async def test_a_seldom_low_latency_writer_keeps_reading_the_marker(embedded_engine, monkeypatch):
    """Or else each of its appends would wait for the object store."""
    monkeypatch.setattr(fence, "_BUSY_SECONDS", 0)
    await one_record(embedded_engine, "LowLatency")
    reads = embedded_engine.objects.get_versioned = mock.AsyncMock(
        wraps=embedded_engine.objects.get_versioned
    )
    await eventually(lambda: reads.await_count >= 5)


async def test_a_broker_that_serves_only_consumers_stops_too(server_stores, back_up, monkeypatch):
    with ThreadBroker(server_stores) as broker:
        monkeypatch.setattr(fence, "_BUSY_SECONDS", 0)
        broker.edit(lambda draft: draft.create_topic("default", "orders"))
        await asyncio.to_thread(broker.run, lambda e: e.pairing.record_changes(at_once=True))
        await eventually(lambda: not broker.engine.pairing.fence._busy.is_set())
        await recovered(await back_up(), of_a_copy=True)
        assert broker.engine.metadata.failure is None

        consumer = Consumer({"bootstrap.servers": broker.address, "group.id": "readers"})
        consumer.commit(offsets=[TopicPartition("orders", 0, 0)])
        assert "fenced it off" in str(await eventually(lambda: broker.engine.metadata.failure))
        consumer.close()


def test_a_batch_that_was_stored_as_the_broker_stopped_is_not_called_absent(server_stores):
    with ThreadBroker(server_stores) as broker, Wire(broker.address) as wire:
        wire.create_topic("orders")
        engine, call, stored = broker.engine, broker.engine.metadata._call, []

        async def commit_and_lose_the_marker(kind, *arguments):
            outcome = await call(kind, *arguments)
            if kind == "commit":
                stored.extend(outcome)
                await engine.unfenced_objects.delete([MARKER])
                await asyncio.sleep(fence.FENCE_TIMEOUT)
            return outcome

        engine.metadata._call = commit_and_lose_the_marker
        answer = wire.produce("orders", client_batch([(0, None, b"kept", [])]))
        assert [outcome.status for outcome in stored] == [AppendStatus.STORED]
        assert isinstance(engine.metadata.failure, StoresNotPaired)
        assert answer.error_code == Code.REQUEST_TIMED_OUT
