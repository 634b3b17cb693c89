"""Runs work in the background: tasks tied to a block, periodic passes and threads."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, TypeVarTuple

from lakestream.api.errors import LakestreamError, MustStop

_T = TypeVar("_T")
_R = TypeVar("_R")
_Args = TypeVarTuple("_Args")

logger = logging.getLogger(__name__)
# Each can hold several copies of a decompressed batch. More cores are used by more pods.
_THREADS = ThreadPoolExecutor(2, "storage")


async def run_cpu(act: Callable[[*_Args], _T], *args: *_Args) -> _T:
    """Runs a function on the shared threads. It is for work that needs a core and never waits."""
    return await asyncio.get_running_loop().run_in_executor(_THREADS, act, *args)


async def stop(*tasks: "asyncio.Task[Any]") -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def running(*work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Runs the coroutines as tasks for the length of the block, and then cancels them."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    for task in tasks:
        task.add_done_callback(_report_failure)
    try:
        yield
    finally:
        await stop(*tasks)


def _report_failure(task: "asyncio.Task[None]") -> None:
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, MustStop):
        logger.error("A background task has stopped", exc_info=error)


async def repeat(what: str, interval: float, act: Callable[[], Awaitable[object]]) -> None:
    """Starts `act` every `interval` seconds. A failure is logged once, until it changes."""
    last = None
    while True:
        started = time.monotonic()
        try:
            await act()
            if last:
                logger.info("%s works again", what)
            last = None
        except MustStop:
            return  # The engine reports it, and ends the process.
        except Exception as error:
            if str(error) != last:
                bug = not isinstance(error, LakestreamError)
                logger.warning("%s failed and will be retried: %s", what, error, exc_info=bug)
            last = str(error)
        await asyncio.sleep(max(interval - (time.monotonic() - started), interval / 10))


async def map_bounded(
    items: Iterable[_T], act: Callable[[_T], Awaitable[_R]], at_once: int
) -> list[_R]:
    """Maps `at_once` items at a time, keeping their order. The first failure cancels the rest."""
    results: dict[int, _R] = {}
    queue = enumerate(items)

    async def work() -> None:
        for place, item in queue:
            results[place] = await act(item)

    workers = [asyncio.create_task(work()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        await stop(*workers)
    return [results[place] for place in range(len(results))]
