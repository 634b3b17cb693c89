import asyncio

import pytest

from lakestream import Closed, InvalidArgument, OffsetOutOfRange, Record
from lakestream.roles.compactor import maintenance_of
from tests.support.lifecycle import compact


@pytest.fixture
async def log(log):
    for start in (0, 5):
        await log.append(Record(b"%d" % n) for n in range(start, start + 5))
    return log


async def read(cursor, **limits):
    return [record.offset for record in (await cursor.read_entries(**limits)).records]


async def test_reads_advance_and_are_bounded_and_filtered(log, tiers):
    async for _ in tiers():
        cursor = await log.open_ephemeral_cursor("c", 1)
        assert await read(cursor, max_records=2) == [1, 2]
        assert await read(cursor, max_bytes=1) == [3]
        assert await read(cursor, end=5) == [4]
        assert await read(cursor, end=2) == []
        assert await read(cursor, max_records=2, skip=lambda r: int(r.value) % 2) == [6, 8]
        assert (cursor.read_offset, await cursor.has_more_entries()) == (9, True)
        assert await read(cursor, skip=lambda _: True) == []
        assert (cursor.read_offset, await cursor.has_more_entries()) == (10, False)
        assert await cursor.get_number_of_entries_in_backlog() == 9
        await cursor.seek(8)
        assert await read(cursor) == [8, 9]
    assert await log.load_all_cursors() == []


async def test_tasks_that_share_a_cursor_get_each_record_once(log):
    cursor = await log.open_ephemeral_cursor("c")
    shares = await asyncio.gather(*(read(cursor, max_records=3) for _ in range(4)))
    assert shares == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]


async def test_iteration_loses_nothing_to_a_break_and_follows_a_seek(log):
    cursor, seen = await log.open_cursor("c"), []
    await cursor.individual_delete(1)
    async for record in cursor:
        seen.append(record.offset)
        if record.offset == 2:
            break
    async for record in cursor:
        seen.append(record.offset)
        if record.offset == 4:
            await cursor.seek(6)
        if record.offset == 6:
            await cursor.mark_delete(7)
    assert seen == [0, 2, 3, 4, 6, 8, 9]


@pytest.mark.parametrize("kind", ["open_cursor", "open_ephemeral_cursor"])
async def test_individual_acknowledgements_join_the_mark_when_the_gap_closes(log, kind):
    cursor = await getattr(log, kind)("c")
    await cursor.individual_delete(2, 3)
    await cursor.individual_delete(7)
    assert (cursor.mark_delete_offset, await cursor.first_non_deleted_offset()) == (-1, 0)
    assert [n for n in range(10) if cursor.is_offset_individually_deleted(n)] == [2, 3, 4, 7]
    assert await cursor.get_number_of_entries_in_backlog() == 6
    assert await read(cursor) == [0, 1, 5, 6, 8, 9]

    await cursor.mark_delete(1)
    await cursor.mark_delete(0)
    assert (cursor.mark_delete_offset, await cursor.first_non_deleted_offset()) == (4, 5)
    await cursor.seek(0)
    assert await read(cursor) == [5, 6, 8, 9]
    await cursor.individual_delete(5, 5)
    assert (cursor.mark_delete_offset, await cursor.first_non_deleted_offset()) == (9, None)
    assert await cursor.get_number_of_entries_in_backlog() == 0


async def test_a_durable_cursor_resumes_in_another_process(log, elsewhere):
    async with await log.open_cursor("billing's", 0) as cursor:
        assert await read(cursor) == list(range(1, 10))
        await cursor.mark_delete(2, {"batch": 7})
        await cursor.individual_delete(5)
    other = await elsewhere.open_log("shop/orders")
    await other.open_cursor("audit")
    for resumed in (await other.open_cursor("billing's", 8), await other.load_cursor("billing's")):
        assert (resumed.mark_delete_offset, resumed.properties) == (2, {"batch": 7})
        assert await read(resumed) == [3, 4, 6, 7, 8, 9]
    assert [found.name for found in await log.load_all_cursors()] == ["audit", "billing's"]

    assert [await log.delete_cursor("billing's") for _ in range(2)] == [True, False]
    assert await log.load_cursor("billing's") is None
    with pytest.raises(Closed, match="was deleted"):
        await resumed.mark_delete(9)


async def test_two_processes_never_undo_each_others_acknowledgements(log, elsewhere):
    logs = [log, await elsewhere.open_log("shop/orders")]
    both = await asyncio.gather(*(each.open_cursor("c") for each in logs))
    await asyncio.gather(*(both[n % 2].individual_delete(n) for n in range(9, -1, -1)))
    assert (await log.load_cursor("c")).mark_delete_offset == 9


async def test_trimmed_records_need_no_acknowledgement(log):
    cursor = await log.open_cursor("c")
    await log.soft_trim(2)
    assert await cursor.get_number_of_entries_in_backlog() == 7
    assert await read(cursor, max_records=1) == [3]
    await cursor.individual_delete(3)
    assert cursor.mark_delete_offset == 3


async def test_offsets_that_key_compaction_emptied_are_no_backlog(engine, catalog):
    await catalog.create_stream("shop/state", config={"cleanup.policy": "compact"})
    log = await catalog.open_log("shop/state")
    await log.append(Record(b"v", bytes([key])) for key in b"aabbccdd")
    await compact(engine)
    await maintenance_of(engine).run()
    cursor = await log.open_cursor("c")
    for acknowledged, mark, backlog in ((5, 0, 3), (1, 2, 2), (3, 5, 1), (7, 7, 0)):
        await cursor.individual_delete(acknowledged)
        assert cursor.mark_delete_offset == mark
        assert await cursor.get_number_of_entries_in_backlog() == backlog


async def test_nothing_can_be_acknowledged_before_it_is_written(log):
    cursor = await log.open_cursor("c")
    for call in (
        cursor.mark_delete(10),
        cursor.individual_delete(9, 2),
        cursor.seek(11),
        log.open_cursor("ahead", 10),
        log.open_ephemeral_cursor("ahead", 11),
    ):
        with pytest.raises(OffsetOutOfRange):
            await call
    for call in (cursor.mark_delete(1, {"n": "1"}), log.open_cursor(""), log.open_cursor("a\0")):
        with pytest.raises(InvalidArgument):
            await call
    assert await (await log.load_cursor("c")).get_number_of_entries_in_backlog() == 10
