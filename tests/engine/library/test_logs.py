import asyncio
import time
from dataclasses import replace

import pytest

from lakestream import (
    BatchTooLarge,
    InvalidArgument,
    InvalidRecord,
    LogFenced,
    OffsetOutOfRange,
    Record,
    StreamPermanentlyDeleted,
)
from lakestream.api.units import GIB, MIB
from tests.support.lifecycle import HOUR, age, compact, objects_after_gc, offsets
from tests.support.logs import STANDARD


def numbered(start, end):
    return [Record(b"%010d" % n) for n in range(start, end)]


async def fill(log, entries=3, each=4):
    return [await log.append(numbered(n * each, (n + 1) * each)) for n in range(entries)]


def read(result):
    return [record.offset for record in result.records], result.next_offset


async def test_records_come_back_as_they_were_appended(log, elsewhere, tiers):
    sent = [
        Record(b"v", b"k", (("b", b"1"), ("a", None), ("b", b"")), timestamp=5),
        Record(None, b"", timestamp=-1),
        Record(b"", None, (("é", b"\xff"),), timestamp=253402300799999),
    ]
    first, second = await log.append(sent[0]), await log.append(iter(sent[1:]))
    assert [(e.offset, e.end, e.record_count) for e in (first, second)] == [(0, 1, 1), (1, 3, 2)]
    other = await elsewhere.open_log("shop/orders", log_id=log.id)
    async for _ in tiers():
        assert [r async for r in other.records()] == [
            replace(record, offset=offset) for offset, record in enumerate(sent)
        ]


async def test_a_record_without_a_timestamp_gets_the_time_of_its_append(catalog, log):
    before = time.time_ns() // 10**6
    await log.append(Record(b"v"))
    assert before <= (await log.read_entry(0)).records[0].timestamp <= time.time_ns() // 10**6

    await catalog.create_stream("shop/timed", config={"message.timestamp.type": "LogAppendTime"})
    timed = await catalog.open_log("shop/timed")
    entry = await timed.append(Record(b"v", timestamp=5))
    assert (await timed.read_entry(0)).records[0].timestamp == entry.timestamp


async def test_appends_keep_their_call_order_and_processes_never_share_an_offset(log, elsewhere):
    logs = [log, await elsewhere.open_log("shop/orders")]
    sent = [(logs[n % 2], Record(b"%d" % n)) for n in range(60)]
    entries = await asyncio.gather(*(target.append(record) for target, record in sent))
    given = [entry.offset for entry in entries]
    assert (given[::2], given[1::2]) == (sorted(given[::2]), sorted(given[1::2]))
    stored = [record.value async for record in log.records()]
    assert [stored[offset] for offset in given] == [record.value for _, record in sent]
    assert len(stored) == 60


async def test_a_cancelled_append_does_not_hold_up_the_next(log):
    cancelled = asyncio.create_task(log.append(Record(b"maybe")))
    await asyncio.sleep(0)
    cancelled.cancel()
    entry = await log.append(Record(b"next"))
    assert (await log.read_entry(entry.offset)).records[0].value == b"next"


async def test_a_refused_append_stores_nothing(catalog, log):
    for records, error in [
        ([], InvalidRecord),
        ([b"bare bytes"], InvalidRecord),
        ([Record(b"good"), Record("text")], InvalidRecord),
        ([Record(b"v", timestamp=-2)], InvalidRecord),
        ([Record(b"v", timestamp=1.5)], InvalidRecord),
        ([Record(b"v", timestamp="now")], InvalidRecord),
        ([Record(b"v", headers={"id": b"1"})], InvalidRecord),
        ([Record(bytes(MIB + 100))], BatchTooLarge),
    ]:
        with pytest.raises(error):
            await log.append(records)
    assert await log.get_last_offset() == -1


async def test_reads_are_bounded_by_count_size_and_end(log, tiers):
    await fill(log)
    async for _ in tiers():
        assert read(await log.read_entries(2, max_records=3)) == ([2, 3, 4], 5)
        assert read(await log.read_entries(3, max_bytes=29)) == ([3, 4], 5)
        assert read(await log.read_entries(3, max_bytes=30)) == ([3, 4, 5], 6)
        assert read(await log.read_entries(3, max_bytes=1)) == ([3], 4)
        assert read(await log.read_entries(7, end=9)) == ([7, 8], 9)
        assert read(await log.read_entries(10)) == ([10, 11], 12)
        assert read(await log.read_entries(12)) == ([], 12)
        assert (await log.read_entry(5)).offset == 5
        assert await log.read_entry(12) is None
        assert [record.offset async for record in log.records(3, 6)] == [3, 4, 5]
        with pytest.raises(OffsetOutOfRange):
            await log.read_entries(13)
    for arguments in ({"start": -1}, {"max_records": 0}, {"max_bytes": 0}, {"start": 2**63}):
        with pytest.raises(InvalidArgument, match=next(iter(arguments))):
            await log.read_entries(**arguments)


async def test_a_read_fills_its_limits_across_many_fetches(log, tiers):
    await asyncio.gather(*(log.append([Record(bytes(20_000))] * 40) for _ in range(3)))
    async for _ in tiers():
        result = await log.read_entries(1, max_records=100, max_bytes=GIB)
        assert read(result) == (list(range(1, 101)), 101)
        assert await offsets(log) == list(range(120))


async def test_a_follower_sees_later_appends_until_the_stream_is_dropped(log, elsewhere):
    other, following = await elsewhere.open_log("shop/orders"), log.records(follow=True)
    for offset in range(2):
        waiting = asyncio.ensure_future(anext(following))
        await other.append(Record(b"v"))
        assert (await waiting).offset == offset
    waiting = asyncio.ensure_future(anext(following))
    await elsewhere.drop_stream("shop/orders")
    with pytest.raises(StreamPermanentlyDeleted):
        await waiting


async def test_an_empty_log_has_offsets_and_a_trim_may_empty_one(log):
    async def extent():
        return await log.get_first_offset(), await log.get_last_offset(), await offsets(log)

    assert await extent() == (0, -1, [])
    assert await log.soft_trim(5) == 0
    await log.append(numbered(0, 3))
    assert await extent() == (0, 2, [0, 1, 2])
    assert await log.soft_trim(99) == 3
    assert await extent() == (3, 2, [])
    assert (await log.get_message_count(), await log.get_entry_metadata_range()) == (0, [])
    assert read(await log.read_entries(0)) == ([], 3)
    await log.append(Record(b"v"))
    assert await extent() == (3, 3, [3])


async def test_soft_trim_is_inclusive_and_hard_trim_exclusive_in_both_tiers(log, tiers):
    await fill(log)
    async for tier in tiers():
        low = 1 if tier == "wal" else 6
        assert await log.soft_trim(low) == low + 1
        assert await log.hard_trim(low + 2) == low + 2
        assert await log.soft_trim(0) == await log.hard_trim(0) == low + 2
        assert await log.get_first_offset() == (await log.read_entry(0)).offset == low + 2
        assert await offsets(log) == list(range(low + 2, 12))
        assert await log.get_message_count() == 10 - low
        assert await log.get_entry_metadata(low + 1) is None
        assert (await log.get_entry_metadata(low + 2)).offset == low + 2


async def test_only_hard_trim_frees_objects_at_once(engine, catalog):
    await catalog.create_stream("shop/orders", config=STANDARD)
    log = await catalog.open_log("shop/orders")
    await fill(log)
    await log.soft_trim(8)
    assert len(await objects_after_gc(engine)) == 3
    await log.hard_trim(7)
    assert len(await objects_after_gc(engine)) == 2
    assert await offsets(log) == [9, 10, 11]


async def test_entry_metadata_describes_what_is_stored_together(engine, log):
    entries = await fill(log)
    assert await log.get_entry_metadata_range() == entries
    assert await log.get_entry_metadata_range(3, 8) == entries[:2]
    assert await log.get_entry_metadata(6) == entries[1]
    assert await log.get_entry_metadata(12) is None
    await compact(engine)
    [whole] = await log.get_entry_metadata_range()
    size = sum(entry.size for entry in entries)
    assert whole == replace(entries[-1], offset=0, record_count=12, size=size)


async def test_binary_search_finds_the_highest_offset_that_passes(log):
    await fill(log, entries=5, each=3)
    await log.soft_trim(0)
    for limit in range(-1, 16, 2):
        for low, high in ((0, 99), (4, 10), (7, 7), (9, 2), (15, 20)):
            passing = [
                o for o in range(max(low, 1), min(high, 14) + 1) if max(o - o % 3, 1) <= limit
            ]
            found = await log.binary_search_offset(low, high, lambda e, n=limit: e.offset <= n)
            assert found == max(passing, default=-1), (limit, low, high)


async def test_the_retention_trim_offset_is_only_computed(engine, log):
    size = (await log.append(numbered(0, 4))).size
    await age(engine, log.id, 2 * HOUR)
    await fill(log, entries=2)
    for arguments, expected in [
        ((11, -1, -1), -1),
        ((11, HOUR, -1), 3),
        ((2, HOUR, -1), 2),
        ((11, 3 * HOUR, -1), -1),
        ((11, -1, 3 * size), -1),
        ((11, -1, 3 * size - 1), 3),
        ((11, HOUR, size), 7),
        ((9, 0, -1), 9),
        ((9, -1, 0), 9),
    ]:
        assert await log.compute_retention_trim_offset(*arguments) == expected, arguments
    assert await log.get_first_offset() == 0


async def test_a_fence_holds_in_every_process_and_leaves_reads_alone(engine, log, elsewhere):
    await log.append(Record(b"v"))
    await (await elsewhere.open_log("shop/orders")).fence()
    with pytest.raises(LogFenced):
        await log.append(Record(b"late"))
    await compact(engine)
    assert await offsets(log) == [0]


async def test_a_writer_routes_by_index_by_key_and_in_turn(catalog):
    layout = (await catalog.create_stream("shop/orders", partitions=3)).layout
    writer, reader = (
        await catalog.open_writer("shop/orders"),
        await catalog.open_reader("shop/orders"),
    )
    turns = [(await writer.write([Record(b"a"), Record(b"b")]))[1].log_id for _ in range(6)]
    assert (sorted(turns[:3]), turns[3:]) == (list(layout.log_ids), turns[:3])

    keyed = [Record(b"%d" % n, b"key %d" % (n % 7)) for n in range(20)]
    for record, position in zip(keyed, await writer.write(keyed), strict=True):
        assert position.log_id == layout.resolve_for_write(record.key)
        assert (await reader.read(*position, max_records=1)).records[0].value == record.value
    assert (await writer.write(keyed[0], partition=2))[0].log_id == layout.log_ids[2]
    assert await writer.write([]) == []

    ends = [(await reader.read(log_id)).next_offset for log_id in layout.log_ids]
    for call in (
        writer.write(keyed, partition=3),
        writer.write(keyed, partition=-1),
        writer.write([*keyed, Record("text", b"key")]),
        writer.write(Record(b"v", "text")),
        reader.read(999),
        catalog.open_log("shop/orders"),
        catalog.open_log("shop/orders", 3),
        catalog.open_log("shop/orders", log_id=999),
    ):
        with pytest.raises(InvalidArgument):
            await call
    assert [(await reader.read(log_id)).next_offset for log_id in layout.log_ids] == ends


@pytest.mark.parametrize(("side", "sign"), [("before", -1), ("after", 1)])
async def test_timestamps_are_held_to_the_limits_of_the_topic(catalog, side, sign):
    config = {f"message.timestamp.{side}.max.ms": str(HOUR)}
    await catalog.create_stream("shop/carts", partitions=2, config=config)
    log, writer = await catalog.open_log("shop/carts", 0), await catalog.open_writer("shop/carts")
    keys = {writer.layout.resolve_for_write(b"%d" % n): b"%d" % n for n in range(20)}
    here, there = (keys[log_id] for log_id in writer.layout.log_ids)
    now = time.time_ns() // 1_000_000
    near = Record(b"near", here, timestamp=now + sign * HOUR // 2)
    far = Record(b"far", there, timestamp=now + sign * 2 * HOUR)
    for store in (log.append, writer.write):
        with pytest.raises(InvalidRecord, match=r"message\.timestamp"):
            await store([near, far])
    stored = await log.append([near, Record(b"other side", timestamp=now - sign * 2 * HOUR)])
    assert (stored.offset, stored.end) == (0, 2)
