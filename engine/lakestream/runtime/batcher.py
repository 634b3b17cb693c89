"""Gathers many small concurrent calls into a few batches, so that they share a transaction."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_BATCH = 1000


class Batcher(Generic[T, R]):
    """Applies one batch at a time. What is submitted meanwhile makes up the next.

    It pauses after a batch of several, so that batches grow under load. A lone caller never waits.
    """

    def __init__(self, apply: Callable[[list[T]], Awaitable[Sequence[R]]], pause: float) -> None:
        self._apply = apply
        self._pause = pause
        self._queue: dict[asyncio.Future[R], T] = {}
        self._arrived = asyncio.Event()

    async def submit(self, item: T) -> R:
        """Returns the item's result or raises its batch's error, once `run` has applied it."""
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue[future] = item
        self._arrived.set()
        try:
            return await future
        finally:
            self._queue.pop(future, None)  # No budget counts it once its caller has left.

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._queue:
                if 1 < await self._flush() < _MAX_BATCH:
                    await asyncio.sleep(self._pause)

    async def _flush(self) -> int:
        """Applies the next batch, and gives its size."""
        taken = {f: self._queue.pop(f) for f in list(itertools.islice(self._queue, _MAX_BATCH))}
        futures = [future for future in taken if not future.done()]
        try:
            results = await self._apply([taken[future] for future in futures]) if futures else ()
        except Exception as error:
            for future in futures:
                if not future.done():
                    future.set_exception(error)
        else:
            for future, result in zip(futures, results, strict=True):
                if not future.done():
                    future.set_result(result)
        return len(taken)
