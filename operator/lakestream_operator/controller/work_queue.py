"""A queue for the small jobs that run beside the passes, and must not wait for one."""

import asyncio
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from lakestream.runtime.backoff import Backoff
from lakestream_operator.kube.client import Kube, KubeError

_T = TypeVar("_T")


class WorkQueue(ABC, Generic[_T]):
    """Handles one item at a time. An item that fails waits for its retry outside the queue."""

    backoff: Backoff

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._waiting: asyncio.Queue[_T] = asyncio.Queue()

    def add(self, item: _T) -> None:
        self._waiting.put_nowait(item)

    async def run(self) -> None:
        while True:
            item = await self._waiting.get()
            try:
                await self._handle(item)
            except KubeError as error:
                if self._should_retry(item, error):
                    asyncio.get_running_loop().call_later(self.backoff.delay(), self.add, item)

    @abstractmethod
    async def _handle(self, item: _T) -> None: ...

    @abstractmethod
    def _should_retry(self, item: _T, error: KubeError) -> bool: ...
