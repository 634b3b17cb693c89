"""Compressing a row group for a consumer must not hold up the broker's other requests."""

import threading

from lakestream.storage.read import batches
from tests.support.batches import client_batch
from tests.support.lifecycle import compact
from tests.support.logs import new_logs, queue, read_all


async def test_row_groups_are_compressed_off_the_event_loop(embedded_engine, monkeypatch):
    [log_id] = await new_logs(embedded_engine)
    await queue(embedded_engine, log_id, client_batch([(0, None, bytes(1000), ())] * 800, "gzip"))
    await compact(embedded_engine)
    compress, threads = batches.compress, set()

    def watched(*arguments):
        threads.add(threading.current_thread())
        return compress(*arguments)

    monkeypatch.setattr(batches, "compress", watched)
    assert len(await read_all(embedded_engine, log_id)) == 800
    assert threads and threading.current_thread() not in threads
