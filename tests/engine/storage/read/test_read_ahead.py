"""A reader that keeps going gets several row groups for each request to the object store."""

import random

import pytest

from lakestream import Record
from lakestream.api.errors import DamagedObject, StoreUnavailable
from lakestream.api.logs import PartitionRead
from lakestream.api.units import KIB, MIB
from lakestream.storage.read import read_ahead
from tests.support.lifecycle import compact, open_log
from tests.support.logs import read_all

GROUP = 20 * KIB
VALUES = [random.Random(n).randbytes(1000) for n in range(400)]


async def compacted(engine):
    log = await open_log(engine)
    await log.append([Record(value) for value in VALUES])
    await compact(engine)
    [entry] = await engine.logs.entries(log.id)
    assert len(entry.groups) == 20
    return entry


def intercept(engine, monkeypatch, change=lambda position, data: data):
    lengths, get_range = [], engine.objects.get_range

    async def counted(key, position, length):
        lengths.append(length)
        return change(position, await get_range(key, position, length))

    monkeypatch.setattr(engine.objects, "get_range", counted)
    return lengths


async def fetch(engine, entry, offset):
    [fetched] = await engine.reader.fetch([PartitionRead(entry.log_id, offset, GROUP + KIB)], MIB)
    return fetched


@pytest.mark.parametrize(("room", "requests"), [(MIB, 3), (70 * KIB, 7), (0, 21)])
async def test_a_replay_fetches_each_byte_once_whatever_the_room(
    embedded_stores, monkeypatch, room, requests
):
    async with embedded_stores.open(row_group_bytes=GROUP, read_ahead_bytes=room) as engine:
        entry = await compacted(engine)
        lengths = intercept(engine, monkeypatch)
        assert await read_all(engine, entry.log_id, 0, GROUP + KIB) == list(enumerate(VALUES))
        assert (len(lengths), sum(lengths)) == (requests, entry.stored_size)


async def test_damage_ahead_fails_only_the_read_that_gets_there(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)

        def damaged(position, data):
            data, at = bytearray(data), entry.groups[5].position + 100 - position
            if 0 <= at < len(data):
                data[at] ^= 1
            return memoryview(data)

        intercept(engine, monkeypatch, damaged)
        offset = 0
        while not (fetched := await fetch(engine, entry, offset)).error:
            offset = fetched.next_offset
        assert isinstance(fetched.error, DamagedObject)
        assert offset == entry.groups[4].end


async def test_a_failed_request_leaves_nobody_waiting(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP) as engine:
        entry = await compacted(engine)
        offset, failures = (await fetch(engine, entry, 0)).next_offset, [StoreUnavailable("down")]

        def failing_once(position, data):
            if failures:
                raise failures.pop()
            return data

        intercept(engine, monkeypatch, failing_once)
        assert isinstance((await fetch(engine, entry, offset)).error, StoreUnavailable)
        assert await read_all(engine, entry.log_id, 0, GROUP + KIB) == list(enumerate(VALUES))


async def test_a_reader_that_left_gives_up_its_room(embedded_stores, monkeypatch):
    async with embedded_stores.open(row_group_bytes=GROUP, read_ahead_bytes=70 * KIB) as engine:
        entry = await compacted(engine)
        await fetch(engine, entry, (await fetch(engine, entry, 0)).next_offset)
        lengths = intercept(engine, monkeypatch)
        for start, abandoned_after, groups in ((7, 3600, 1), (12, -1, 4)):
            monkeypatch.setattr(read_ahead, "ABANDONED_AFTER", abandoned_after)
            first = await fetch(engine, entry, entry.groups[start].end)
            await fetch(engine, entry, first.next_offset)
            assert round(lengths[-1] / GROUP) == groups
