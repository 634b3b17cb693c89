"""Takes one step of the tables' real scheduler, and waits until all that it started is over."""

import asyncio
from unittest import mock

from lakestream.tables.delivery.attempt import AttemptResult


async def step_until_idle(engine, materializer):
    """Checks every catalog, and serves every stream that is due until it is done or stopped.

    Only time is taken out: everything is due now, but for a policy's own `commit.interval`. A retry
    comes at once, and a stream that is stopped or leased elsewhere waits for the next call.
    Attempts and checks take turns, so that a test can count store calls. The first error that the
    scheduler only logs is raised.
    """
    guarded, turn, results, errors = materializer._guarded, asyncio.Lock(), {}, []

    async def watched(coroutine):
        try:
            async with turn:
                return await coroutine
        except Exception as error:
            errors.append(error)
            raise

    async def in_turn(coroutine, what):
        result = results[asyncio.current_task()] = await guarded(watched(coroutine), what)
        return result

    async def without_waiting(*_):
        retry = results[asyncio.current_task()] is AttemptResult.RETRY
        raise TimeoutError if retry else asyncio.CancelledError

    await engine.catalog.refresh()
    materializer._survey_at = 0
    materializer._checks = dict.fromkeys(materializer._checks, 0)
    with (
        mock.patch.multiple(materializer, _guarded=in_turn, _wait_for_edit=without_waiting),
        mock.patch.object(materializer._attempt, "interval", 0),
    ):
        await materializer.step()
        ends = await asyncio.gather(*materializer._tasks, return_exceptions=True)
    if errors := errors + [end for end in ends if isinstance(end, Exception)]:
        raise errors[0]
