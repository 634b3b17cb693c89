"""A failed commit does not keep its batches in memory."""

import gc
import weakref

from lakestream.api.errors import StoreUnavailable
from tests.support.logs import append, new_logs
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
