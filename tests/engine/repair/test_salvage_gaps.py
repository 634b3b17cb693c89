"""An idempotent producer outlives the database, and no WAL object has one of its batches."""

import pytest

from lakestream.api.errors import SequenceGap
from lakestream.metadata.log.append import Append
from lakestream.metadata.log.objects import new_name
from lakestream.repair import fencing
from lakestream.storage.formats import wal
from tests.support.batches import client_batch
from tests.support.logs import AUTO, STANDARD, keys_in, new_logs, queue, read_all
from tests.support.recovery import emptied, recovered


def batch(sequence):
    return client_batch([(1, None, b"%d" % sequence, ())], producer=(7, 0, sequence))


@pytest.mark.parametrize(
    ("profile", "exact", "uploaded", "sent_later", "expected", "set_aside"),
    [
        (AUTO, [0], [1, 3, 4, 3], [2, 3, 4, 5], [0, 1, 2, 3, 4, 5], 2),
        (STANDARD, [0], [2, 3, 4, 5], [1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6], 4),
        (AUTO, [], [1], [0, 1, 2], [0, 1, 2], 1),
        # With five batches after it, the missing one was answered.
        (AUTO, [0], [2, 3, 4, 5, 6], [6, 7], [0, 2, 3, 4, 5, 6, 7], 0),
        (AUTO, [0], [2, 3, 5, 6], [4, 5, 6], [0, 2, 3, 4, 5, 6], 2),
        (AUTO, [0], [2], [3, 4], [0, 3, 4], 1),
        # The log had forgotten the producer.
        (STANDARD, [], [8, 9], [10], [8, 9, 10], 0),
    ],
)
async def test_what_it_sends_again_is_stored_once_and_in_order(
    profile, exact, uploaded, sent_later, expected, set_aside, embedded_stores, monkeypatch
):
    monkeypatch.setattr(fencing, "_CLOCK_RATE_SLACK", 0)
    async with embedded_stores.open() as engine:
        [log_id] = await new_logs(engine, 1, profile)
        for sequence in exact:
            await queue(engine, log_id, batch(sequence))
        data, _ = wal.encode([Append(log_id, batch(n), 1, 1, False, None, 0) for n in uploaded])
        await engine.objects.put(f"wal/{new_name(engine.clock.now_ms())}", data)
    new = emptied(embedded_stores)
    told = "\n".join((await recovered(new)).lines())
    async with new.open() as engine:
        for sequence in sent_later:
            try:
                await queue(engine, log_id, batch(sequence))
            except SequenceGap:
                await queue(engine, log_id, batch(sequence))
        assert [int(value) for _, value in await read_all(engine, log_id)] == expected
        assert len(await keys_in(engine, "set-aside")) == bool(set_aside)
    assert (f"which follow a missing batch: {set_aside}" in told) == bool(set_aside)
