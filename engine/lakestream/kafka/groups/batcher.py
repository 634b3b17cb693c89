"""Turns many small calls into few transactions."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MAX_BATCH = 1000


class Batcher(Generic[T, R]):
    """One batch runs at a time, and what arrives meanwhile is the next.

    A pause follows a batch of several, so that a crowd shares more while a lone caller never waits.
    """

    def __init__(self, apply: Callable[[list[T]], Awaitable[Sequence[R]]], pause: float) -> None:
        self._apply = apply
        self._pause = pause
        self._queue: list[tuple[T, asyncio.Future[R]]] = []
        self._arrived = asyncio.Event()

    async def submit(self, item: T) -> R:
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._queue.append((item, future))
        self._arrived.set()
        return await future

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived.clear()
            while self._queue:
                taken, self._queue = self._queue[:_MAX_BATCH], self._queue[_MAX_BATCH:]
                if batch := [entry for entry in taken if not entry[1].done()]:
                    await self._flush(batch)
                if 1 < len(taken) < _MAX_BATCH:
                    await asyncio.sleep(self._pause)

    async def _flush(self, batch: list[tuple[T, asyncio.Future[R]]]) -> None:
        try:
            results = await self._apply([item for item, _ in batch])
        except Exception as error:
            for _, future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    future.set_result(result)
