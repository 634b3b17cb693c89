"""Gathers many small concurrent calls into a few batches, so that they share a transaction."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_BATCH = 1000


class Batcher(Generic[T, R]):
    """Applies one batch at a time. What is submitted meanwhile makes up the next.

    Batches grow under load in two ways. It pauses after one in which several callers were in a
    hurry, so a lone caller never waits. And a patient caller waits for others to join it.
    """

    def __init__(
        self, apply: Callable[[list[T]], Awaitable[Sequence[R]]], pause: float = 0
    ) -> None:
        self._apply = apply
        self._pause = pause
        self._queue: dict[asyncio.Future[R], T] = {}
        self._arrived = asyncio.Event()
        # Of the callers since the last batch began: the least patience, and how many have none.
        self._patience, self._hurried = math.inf, 0

    async def submit(self, item: T, patience: float = 0) -> R:
        """Returns the item's result or raises its batch's error, once `run` has applied it.

        The item starts no batch within `patience` seconds of the last one's end.
        """
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue[future] = item
        self._hurried += not patience
        if patience < self._patience or len(self._queue) >= _MAX_BATCH:
            self._patience = min(patience, self._patience)
            self._arrived.set()
        try:
            return await future
        finally:
            self._queue.pop(future, None)  # No budget counts it once its caller has left.

    async def run(self) -> None:
        loop, ended = asyncio.get_running_loop(), -math.inf
        while True:
            await self._arrived.wait()
            with contextlib.suppress(TimeoutError):
                while (
                    len(self._queue) < _MAX_BATCH and (due := ended + self._patience) > loop.time()
                ):
                    self._arrived.clear()
                    async with asyncio.timeout_at(due):
                        await self._arrived.wait()
            hurried = self._hurried
            if len(self._queue) <= _MAX_BATCH:
                self._arrived.clear()
                self._patience, self._hurried = math.inf, 0
            size = await self._flush()
            ended = loop.time()
            if hurried > 1 and size < _MAX_BATCH:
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
