"""The Auto profile: which lane an append takes, in what order, and who gets the inline budget."""

import asyncio
import random
import time

import psycopg
import pytest

from lakestream.api.logs import Tier
from lakestream.api.units import KIB, MIB
from lakestream.storage.journal.shipper import Shipper
from lakestream.storage.options import EngineOptions
from lakestream.storage.write.inline_budget import InlineBudget
from lakestream.storage.write.session import WriteSession
from lakestream.storage.write.writer import MAX_INLINE_APPEND
from tests.support.logs import AUTO, LOW_LATENCY, append, keys_in, new_logs, read_all, request
from tests.support.uploads import HeldUploads
from tests.support.waiting import eventually

LARGE = bytes(MAX_INLINE_APPEND)
NEVER = 3600


async def tiers(engine, log_id):
    return [entry.tier for entry in await engine.logs.entries(log_id)]


async def test_by_default_small_appends_make_no_object_and_large_ones_wait_for_no_timer(stores):
    async with stores.open(flush_interval=NEVER) as engine:
        stream = await engine.catalog.edit(lambda d: d.create_topic("shop", "orders", 1))
        [log_id], session = stream.log_ids, WriteSession()
        await append(engine, log_id, b"small", session=session)
        assert await keys_in(engine, "wal") == []
        await append(engine, log_id, LARGE, session=session)
        assert await tiers(engine, log_id) == [Tier.INLINE, Tier.WAL]


@pytest.mark.parametrize(
    ("config", "options"),
    [(None, {}), (AUTO, {"inline_rate": 0}), (LOW_LATENCY, {"inline_rate": 0})],
)
async def test_standard_or_no_inline_rate_keeps_every_byte_out(embedded_stores, config, options):
    async with embedded_stores.open(**options) as engine:
        [log_id] = await new_logs(engine, 1, config)
        await append(engine, log_id, b"x")
        assert await tiers(engine, log_id) == [Tier.WAL]


async def test_early_objects_are_spaced_and_standard_makes_none(embedded_stores):
    async with embedded_stores.open(flush_interval=NEVER) as engine:
        [standard], [auto] = await new_logs(engine), await new_logs(engine, 1, AUTO, "auto")
        first = append(engine, standard, LARGE)
        assert not (await asyncio.wait([first], timeout=0.2))[0]
        await append(engine, auto, LARGE)
        assert first.done()
        assert not (await asyncio.wait([append(engine, auto, LARGE)], timeout=0.2))[0]


async def test_a_request_takes_one_lane_except_for_low_latency(embedded_engine):
    engine = embedded_engine
    small, large, *wide = await new_logs(engine, 8, AUTO)
    [urgent] = await new_logs(engine, 1, LOW_LATENCY, "urgent")
    for sizes in ({small: 10, large: len(LARGE), urgent: 10}, dict.fromkeys(wide, 100 * KIB)):
        await asyncio.gather(*engine.writer.append(request(engine, sizes), WriteSession()))
    assert [await tiers(engine, log_id) for log_id in (small, large, *wide)] == [[Tier.WAL]] * 8
    assert await tiers(engine, urgent) == [Tier.INLINE]


@pytest.mark.parametrize(
    ("awaited", "connection_age", "overtakes"),
    [(True, 5, True), (False, 5, False), (True, 0, False)],
)
async def test_a_trickle_waits_only_for_an_upload_that_may_be_its_producers_own(
    embedded_stores, awaited, connection_age, overtakes
):
    async with embedded_stores.open(flush_size=1) as engine:
        [log_id], session = await new_logs(engine, 1, AUTO), WriteSession()
        session.note_request(1, time.monotonic() - connection_age)
        uploads, bulk = HeldUploads(engine), request(engine, {log_id: len(LARGE)})
        [held] = engine.writer.append(bulk, WriteSession(), awaited=awaited)
        trickle = append(engine, log_id, b"t", session=session)
        gate = await uploads.gate(0)
        await asyncio.wait([trickle], timeout=None if overtakes else 0.2)
        gate.set_result(None)
        assert [(await trickle).offset, (await held).offset] == ([0, 1] if overtakes else [1, 0])


async def test_a_producer_faster_than_the_budget_stays_with_objects_while_it_uploads(
    embedded_stores,
):
    async with embedded_stores.open(inline_rate=64 * KIB) as engine:
        busy, other = await new_logs(engine, 2, AUTO)
        session = WriteSession()
        sent = [append(engine, busy, LARGE, session=session)]
        await asyncio.gather(*sent, append(engine, other, b"x", session=session))
        await append(engine, other, b"x", session=session)
        assert await tiers(engine, other) == [Tier.WAL, Tier.INLINE]


async def test_each_producers_order_holds_across_the_lanes(stores):
    choose = random.Random(1)
    async with stores.open(flush_size=300 * KIB, inline_rate=MIB) as engine:
        log_ids, put = await new_logs(engine, 2, AUTO), engine.objects.put

        async def unevenly(key, data):
            await asyncio.sleep(choose.random() / 50)
            await put(key, data)

        async def produce(name, session):
            answers = []
            for number in range(80):
                value = b"%d %d " % (name, number) + (LARGE if choose.random() < 0.1 else b"")
                answers.append(append(engine, choose.choice(log_ids), value, session=session))
                if choose.random() < 0.4:
                    await asyncio.sleep(choose.random() / 100)
            await asyncio.gather(*answers)

        engine.objects.put = unevenly
        await asyncio.gather(*map(produce, range(4), [None, *(WriteSession() for _ in range(3))]))
        found = []
        for log_id in log_ids:
            sent = [tuple(map(int, v.split()[:2])) for _, v in await read_all(engine, log_id)]
            assert sorted(sent, key=lambda pair: pair[0]) == sorted(sent)
            assert set(await tiers(engine, log_id)) == {Tier.WAL, Tier.INLINE}
            found += sent
        assert sorted(found) == [(name, number) for name in range(4) for number in range(80)]
        assert not engine.writer._last


@pytest.mark.parametrize(("size", "limit"), [(4000, 10_000), (1, 3000)])
async def test_an_outside_snapshot_pins_a_bounded_number_of_inline_bytes(
    server_stores, size, limit
):
    async with server_stores.open(inline_bytes=100_000, inline_pinned_bytes=limit) as engine:
        [log_id] = await new_logs(engine, 1, AUTO)

        async def goes_inline():
            await append(engine, log_id, bytes(size))
            await engine.writer.inline_budget.measure_backlog()
            return (await tiers(engine, log_id))[-1] is Tier.INLINE

        with psycopg.connect(server_stores.metadata) as dump:
            dump.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            dump.execute("SELECT count(*) FROM logs")
            inline = [await goes_inline() for _ in range(8)]
            assert inline[:2] == [True, True] and not any(inline[-2:])
        await eventually(goes_inline)


def budget_of(inline_bytes):
    options = EngineOptions(inline_bytes=inline_bytes)
    return InlineBudget(None, None, Shipper(None, None, options), options)


def test_a_heavy_producer_gets_the_rate_that_the_trickles_leave():
    budget = budget_of(1 << 40)
    heavy, trickles = WriteSession(), [WriteSession() for _ in range(20)]
    taken, refused, began = 0, set(), budget._credited_at
    for millisecond in range(20_000):
        now = began + millisecond / 1000
        for session, size in ((heavy, 64 * KIB), (trickles[millisecond % 20], KIB)):
            if budget.exceeded(size, session.rate(now), now):
                refused.add(session)
            else:
                budget.charge(size, 0)
                taken += size
            session.note_request(size, now)
    assert refused == {heavy}
    assert 20 * 8 * MIB <= taken <= 21 * 8 * MIB


@pytest.mark.parametrize("limit", ["queue", "backlog"])
def test_a_heavy_producer_leaves_room_in_every_limit(limit):
    budget = budget_of((8 if limit == "backlog" else 99) * MIB)
    now = budget._credited_at
    while not (exceeded := budget.exceeded(64 * KIB, 100 * MIB, now := now + 1)):
        budget.charge(64 * KIB, 64 * KIB)
        if limit == "backlog":
            budget.note_finished(64 * KIB, 64 * KIB)
    assert exceeded == limit
    assert budget.exceeded(64 * KIB, 10 * KIB, now) is None


def test_a_producer_is_window_bound_while_its_requests_follow_its_responses():
    session, now = WriteSession(), 1.0

    def rounds(silence, pause):
        nonlocal now
        for _ in range(3):
            session.active_at = now = now + silence
            session.note_request(MIB, now := now + pause)
        return session.window_bound

    session.note_request(MIB, now)
    assert [rounds(0.02, 0.03), rounds(0.25, 0.01), rounds(0.06, 0.5)] == [False, True, False]
