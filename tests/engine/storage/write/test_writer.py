import asyncio
from unittest.mock import AsyncMock

import pytest
import sqlalchemy as sa

from lakestream.api import errors
from lakestream.api.logs import Tier
from lakestream.metadata import schema
from lakestream.metadata.log import objects, producers
from lakestream.metadata.log import rows as logs
from lakestream.roles.compactor import compaction_of
from lakestream.storage.write.session import WriteSession
from lakestream.storage.write.writer import MAX_INLINE_APPEND
from tests.support.batches import client_batch
from tests.support.logs import LOW_LATENCY, append, keys_in, new_logs, queue, read_all, request
from tests.support.uploads import HeldUploads
from tests.support.waiting import eventually


def numbered(sequence, count=1, epoch=0, producer=7):
    records = [(1, None, b"%d" % (sequence + n), []) for n in range(count)]
    return client_batch(records, producer=(producer, epoch, sequence))


async def test_one_object_and_one_row_for_each_log(stores):
    async with stores.open(flush_interval=60) as engine:
        a, b = await new_logs(engine, 2)
        answers = [append(engine, log_id, b"x", b"y") for log_id in (b, a, b, a)]
        await engine.writer.flush()
        assert [answer.result().offset for answer in answers] == [0, 0, 2, 2]
        [key] = await keys_in(engine, "wal")
        for log_id in (a, b):
            [entry] = await engine.logs.entries(log_id)
            assert (entry.key, entry.records, len(entry.extents)) == (key, 4, 1)


async def test_commits_keep_their_order_when_uploads_do_not(embedded_stores):
    async with embedded_stores.open(flush_size=1) as engine:
        [log_id] = await new_logs(engine)
        uploads = HeldUploads(engine)
        first, second = append(engine, log_id, b"1"), append(engine, log_id, b"2")
        (await uploads.gate(1)).set_result(None)
        await eventually(lambda: keys_in(engine, "wal"))
        assert not second.done()
        uploads.gates[0].set_result(None)
        assert [(await first).offset, (await second).offset] == [0, 1]


async def test_a_lost_object_takes_the_later_batches_of_its_connections_alone(embedded_stores):
    async with embedded_stores.open(flush_size=1) as engine:
        [log_id] = await new_logs(engine)
        uploads, session = HeldUploads(engine), WriteSession()
        lost = append(engine, log_id, b"1", session=session)
        later = append(engine, log_id, b"2", session=session)
        other = append(engine, log_id, b"3")
        (await uploads.gate(2)).set_result(None)
        uploads.gates[1].set_result(None)
        uploads.gates[0].set_exception(RuntimeError("refused"))
        for answer in (lost, later):
            with pytest.raises(errors.NotStored):
                await answer
        assert (await other).offset == 0
        assert await read_all(engine, log_id) == [(0, b"3")]


@pytest.mark.parametrize("config", [{}, LOW_LATENCY])
async def test_a_commit_whose_reply_is_lost_is_resolved(engine, config):
    [log_id] = await new_logs(engine, 1, config)
    commit, replies = engine.metadata.commit, []

    async def losing(*arguments, **options):
        replies.append(await commit(*arguments, **options))
        if len(replies) == 1:
            raise errors.StoreUnavailable("the connection broke")
        return replies[-1]

    engine.metadata.commit = losing
    assert (await append(engine, log_id, b"once")).offset == 0
    assert replies[0] == replies[1]
    assert await read_all(engine, log_id) == [(0, b"once")]


async def test_an_object_that_gc_tombstoned_is_never_published(engine):
    [log_id] = await new_logs(engine)
    put = engine.objects.put

    async def overtaken_by_gc(key, data):
        await put(key, data)
        await engine.metadata.write(objects.tombstone_orphans, [key], watermark=False)

    engine.objects.put = overtaken_by_gc
    with pytest.raises(errors.NotStored):
        await append(engine, log_id, b"x")
    assert await engine.logs.entries(log_id) == []


async def test_a_key_older_than_the_tombstones_is_refused(engine):
    now = engine.clock.now_ms()
    fresh, old = (f"wal/{objects.new_name(now - age)}" for age in (0, objects.TOMBSTONE_MS))
    assert await engine.metadata.write(objects.publish, [fresh, old], now, watermark=False) == {
        fresh
    }


async def test_a_retry_is_stored_once_through_any_broker_and_after_a_trim(stores):
    async with stores.open() as one, stores.open() as other:
        [log_id] = await new_logs(one)
        await other.catalog.refresh()
        first = [await queue(one, log_id, numbered(2 * n, 2)) for n in range(5)]
        await one.logs.trim(log_id, 4)
        again = [queue(other, log_id, numbered(2 * n, 2)) for n in (0, 5, 5, 4)]
        assert [(await answer).offset for answer in again] == [0, 10, 10, first[4].offset]
        expected = [(n, b"%d" % n) for n in range(4, 12)]
        assert await read_all(one, log_id) == expected
        await compaction_of(one).run()
        assert await read_all(other, log_id) == expected


@pytest.mark.parametrize(
    ("timeout", "gap"), [(600, errors.SequenceGap), (0, errors.OutOfOrderSequence)]
)
async def test_a_gap_is_retriable_for_a_bounded_time(embedded_stores, timeout, gap):
    async with embedded_stores.open(sequence_gap_timeout=timeout) as engine:
        [log_id] = await new_logs(engine)
        await queue(engine, log_id, numbered(0, epoch=1))
        for batch, error in (
            (numbered(2, epoch=1), gap),
            (numbered(1, epoch=2), gap),
            (numbered(1, epoch=0), errors.StaleProducerEpoch),
        ):
            with pytest.raises(error):
                await queue(engine, log_id, batch)
        assert (await queue(engine, log_id, numbered(0, epoch=2))).offset == 1


async def outcomes(engine, log_id, *sequences):
    """Of batches that are sent together: each one's offset, or None if it is to be sent again."""
    answers = [queue(engine, log_id, numbered(sequence)) for sequence in sequences]
    found = await asyncio.gather(*answers, return_exceptions=True)
    return [None if isinstance(each, errors.SequenceGap) else each.offset for each in found]


@pytest.mark.parametrize("config", [None, LOW_LATENCY], ids=["standard", "low-latency"])
async def test_a_forgotten_producer_goes_on_at_its_first_retry(embedded_engine, config):
    [log_id] = await new_logs(embedded_engine, config=config)
    assert await outcomes(embedded_engine, log_id, 5, 6, 7) == [None] * 3
    assert await outcomes(embedded_engine, log_id, 5, 6, 7, 5, 9) == [0, 1, 2, 0, None]


@pytest.mark.parametrize("first", [0, 5, 2**31 - 1], ids=["new", "forgotten", "wrapping"])
async def test_an_unknown_producers_batches_keep_their_order_across_brokers(embedded_stores, first):
    second = (first + 2) % 2**31
    async with embedded_stores.open() as slow, embedded_stores.open() as other:
        [log_id] = await new_logs(slow)
        await other.catalog.refresh()
        uploads = HeldUploads(slow)
        stuck = queue(slow, log_id, numbered(first, 2))
        assert await outcomes(other, log_id, second, second + 1) == [None, None]
        assert await outcomes(other, log_id, second + 1) == [None]
        # The producer gives the slow broker up, and resends in order until all is stored.
        for _ in range(2):
            resent = [numbered(first, 2), numbered(second), numbered(second + 1)]
            answers = [queue(other, log_id, batch) for batch in resent]
            await asyncio.gather(*answers, return_exceptions=True)
        assert [answer.result().offset for answer in answers] == [0, 2, 3]
        (await uploads.gate(0)).set_result(None)
        assert (await stuck).offset == 0
        values = [int(value) for _, value in await read_all(other, log_id)]
        assert values == [first, first + 1, second, second + 1]


async def test_a_forgotten_producer_may_give_its_oldest_batch_up(embedded_stores):
    async with embedded_stores.open(sequence_gap_timeout=0) as engine:
        [log_id] = await new_logs(engine)
        assert [await outcomes(engine, log_id, n) for n in (5, 6, 6)] == [[None], [None], [0]]


async def test_a_restored_log_knows_a_retry_and_takes_a_later_sequence(engine):
    kept, damaged = await new_logs(engine, 2)
    for log_id in (kept, damaged):
        assert await outcomes(engine, log_id, 0, 1) == [0, 1]
    for _ in range(2):
        await engine.metadata.write(producers.outdate, [damaged], watermark=False)
    assert await outcomes(engine, damaged, 0) == [2]
    assert await outcomes(engine, kept, 1, 8) == [1, None]
    assert await outcomes(engine, kept, 8) == [2]
    assert [await outcomes(engine, kept, 20) for _ in range(2)] == [[None], [None]]


async def test_appends_wait_for_room_while_the_store_is_slow(embedded_stores):
    async with embedded_stores.open(flush_size=1, queued_bytes=10_000) as engine:
        [log_id] = await new_logs(engine)
        uploads = HeldUploads(engine)
        answer = append(engine, log_id, bytes(8000))
        waiting = asyncio.create_task(
            engine.writer.wait_for_capacity(request(engine, {log_id: 8000}))
        )
        gate = await uploads.gate(0)
        assert not waiting.done()
        gate.set_result(None)
        await waiting
        assert answer.done()


async def test_low_latency_does_not_wait_for_another_streams_upload(stores):
    async with stores.open(flush_size=1, queued_bytes=1) as engine:
        [slow], [fast] = await new_logs(engine), await new_logs(engine, 1, LOW_LATENCY, "fast")
        uploads = HeldUploads(engine)
        held = append(engine, slow, b"s")
        gate = await uploads.gate(0)
        await engine.writer.wait_for_capacity(request(engine, {fast: 100}), WriteSession())
        assert (await append(engine, fast, b"f")).offset == 0
        assert not held.done()
        gate.set_result(None)


async def test_order_holds_while_a_stream_changes_between_wal_and_inline(engine):
    [log_id] = await new_logs(engine)
    sent, answers = [], []
    for profile in ("LowLatency", "Standard", "Auto", "Standard", "LowLatency"):
        await engine.catalog.edit(
            lambda d, p=profile: d.update_stream(
                d.topics["orders"], config={"lakestream.profile": p}
            )
        )
        for n in range(12):
            sent.append(b"%d" % len(sent) + bytes(MAX_INLINE_APPEND if n % 4 == 3 else 0))
            answers.append(append(engine, log_id, sent[-1]))
            if n % 3 == 0:
                engine.writer.object_lane.seal()
    assert [(await answer).offset for answer in answers] == list(range(60))
    assert await read_all(engine, log_id) == list(enumerate(sent))
    assert {entry.tier for entry in await engine.logs.entries(log_id)} == {Tier.WAL, Tier.INLINE}


async def test_inline_bytes_are_bounded_and_compaction_frees_them(stores):
    async with stores.open(inline_bytes=10_000) as engine:
        [log_id] = await new_logs(engine, 1, LOW_LATENCY)
        # The engine's own check could fall beside a commit, and be off by it for a second.
        budget = engine.writer.inline_budget
        check, budget.measure_backlog = budget.measure_backlog, AsyncMock()

        async def tier_of_next():
            await append(engine, log_id, bytes(4000))
            await check()
            return (await engine.logs.entries(log_id))[-1].tier

        assert [await tier_of_next() for _ in range(3)] == [Tier.INLINE, Tier.INLINE, Tier.WAL]
        await compaction_of(engine).run()
        inline_rows = sa.select(sa.func.count(schema.log_index.c.inline))
        assert await engine.metadata.read(lambda c: c.scalar(inline_rows)) == 0
        assert await engine.metadata.read(logs.inline_backlog) == (0, None)

        async def inline_again():
            await compaction_of(engine).run()
            return await tier_of_next() is Tier.INLINE

        await eventually(inline_again)
