"""What a commit leaves in memory when it fails, and when it raises the cluster's format."""

import gc
import weakref

import pytest

from lakestream.api.errors import InvalidRecord, StoreUnavailable
from lakestream.api.records import Record
from lakestream.metadata.cluster import processes
from lakestream.metadata.schema import cluster
from lakestream.storage.write import committer
from tests.support.logs import append, new_logs, read_all
from tests.support.waiting import eventually


async def test_what_a_failed_commit_left_in_a_cycle_is_freed(embedded_engine, monkeypatch):
    commit, errors = embedded_engine.metadata.commit, []

    async def failing_once(*arguments, **options):
        if errors:
            return await commit(*arguments, **options)
        error = StoreUnavailable("down")  # Its traceback holds this frame, which holds it.
        errors.append(weakref.ref(error))
        raise error

    [log_id] = await new_logs(embedded_engine)
    monkeypatch.setattr(embedded_engine.metadata, "commit", failing_once)
    gc.disable()
    try:
        await append(embedded_engine, log_id, b"a")
        await eventually(lambda: errors[0]() is None)
    finally:
        gc.enable()


async def test_a_timestamp_that_the_release_cannot_read_needs_format_2(
    embedded_engine, monkeypatch
):
    monkeypatch.setattr(committer, "LAST_TIMESTAMP_OF_FORMAT_1", 1000)
    engine, metadata = embedded_engine, embedded_engine.metadata
    [log_id] = await new_logs(engine)
    await metadata.write(lambda c: c.execute(cluster.update().values(format=1)), watermark=False)
    old = processes.Process("compactor", format=1)
    await metadata.write(processes.beat, "old", old, 600_000, watermark=False)

    far = append(engine, log_id, Record(b"refused", timestamp=1001))
    await append(engine, log_id, Record(b"near", timestamp=1000))
    with pytest.raises(InvalidRecord, match="older release: a compactor"):
        await far
    assert (await metadata.read_cluster()).identity.format == 1

    await metadata.write(processes.leave, "old", watermark=False)
    await append(engine, log_id, Record(b"far", timestamp=1001))
    assert (await metadata.read_cluster()).identity.format == 2
    assert await read_all(engine, log_id) == [(0, b"near"), (1, b"far")]
