"""Many dead letters reach their topic in order, without holding up the compactor's event loop."""

import asyncio
import itertools
from unittest import mock

from lakestream.runtime.tasks import running
from lakestream.tables.delivery import dead_letters


async def test_other_tasks_run_between_the_batches_of_dead_letters(iceberg, monkeypatch):
    monkeypatch.setattr(dead_letters, "_BATCH_BYTES", 1)
    monkeypatch.setattr(dead_letters, "_ROUND_BYTES", 2000)
    engine, values = iceberg.engine, [b"{bad %d" % n for n in range(20)]
    await engine.catalog.edit(lambda draft: draft.create_topic(iceberg.namespace, "rejects", 1))
    await iceberg.declare(framework={"errorHandling": {"mode": "LOG", "dlqTopic": "rejects"}})
    await iceberg.produce(*values)
    turn, built_in, batches = 0, [], dead_letters._batches

    async def count_turns():
        nonlocal turn
        for turn in itertools.count():  # noqa: B007
            await asyncio.sleep(0)

    def watched(*args):
        for batch in batches(*args):
            built_in.append(turn)
            yield batch

    with mock.patch.object(dead_letters, "_batches", watched):
        async with running(count_turns()):
            await iceberg.deliver()

    assert len(set(built_in)) == len(values)
    (log_id,) = iceberg.stream("rejects").log_ids
    offset, found = 0, []
    while offset < (end := (await iceberg.bounds("rejects")).end):
        records, offset = await engine.reader.records(log_id, offset, end, 1 << 20)
        found += records["value"].to_pylist()
    assert found == values
