"""Readers that wait at the end of a log."""

import asyncio
import threading

from lakestream.api.logs import PartitionRead
from lakestream.metadata.log import rows
from tests.support.logs import append, new_logs
from tests.support.waiting import DEADLINE, eventually


async def test_a_waiting_reader_is_woken_by_another_process(stores):
    async with stores.open(flush_interval=0.01) as writing, stores.open() as reading:
        [log_id] = await new_logs(writing)
        assert not await reading.reader.wait({log_id: 0}, 0.01)
        waiting = asyncio.create_task(reading.reader.wait({log_id: 0}, 60))
        await append(writing, log_id, b"a")
        assert await waiting
        [fetched] = await reading.reader.fetch([PartitionRead(log_id, 0, 100)], 100)
        assert fetched.next_offset == 1


async def test_a_poll_that_began_earlier_does_not_confirm_a_watch(embedded_stores, monkeypatch):
    loaded, go_on, load = threading.Event(), threading.Event(), rows.load_offsets

    def slow(connection, ids):
        found = load(connection, ids)
        loaded.set()
        go_on.wait(DEADLINE)
        return found

    async with embedded_stores.open() as writing, embedded_stores.open() as reading:
        [log_id] = await new_logs(writing)
        monkeypatch.setattr(rows, "load_offsets", slow)
        with reading.tail.watch([log_id]) as early:
            first = asyncio.create_task(early.confirm())
            await eventually(loaded.is_set)
            monkeypatch.undo()
            await append(writing, log_id, b"a")
            with reading.tail.watch([log_id]) as late:
                second = asyncio.create_task(late.confirm())
                await asyncio.sleep(0)
                go_on.set()
                assert (await first, await second) == ({log_id: (0, 0, 0)}, {log_id: (0, 1, 1)})
        assert not (reading.tail._watches or reading.tail._unpolled or reading.tail._waiters)


async def test_a_poll_corrects_an_end_that_was_never_reached(embedded_engine):
    [log_id], tail = await new_logs(embedded_engine), embedded_engine.tail
    tail.learn({log_id: 5})
    assert tail.not_at_end({log_id: 0}) == {log_id}
    with tail.watch([log_id]) as watch:
        await watch.confirm()
    assert not tail.not_at_end({log_id: 0})
