"""Stores appends in the metadata store. Whatever gathers during one commit makes the next."""

import asyncio
from collections.abc import Callable

from lakestream.storage.cluster.fence import Fence
from lakestream.storage.write.committer import Committer, QueuedAppend
from lakestream.storage.write.inline_budget import InlineBudget


class InlineLane:
    """Queues inline appends, and tells `finished` of those that have their answers."""

    def __init__(
        self,
        committer: Committer,
        budget: InlineBudget,
        fence: Fence,
        finished: Callable[[list[QueuedAppend]], None],
    ) -> None:
        self._committer, self._budget, self._fence = committer, budget, fence
        self._finished = finished
        self._queue: list[QueuedAppend] = []
        self._changed = asyncio.Event()

    def add(self, queued: QueuedAppend) -> None:
        self._fence.stay_prepared()
        self._budget.charge(len(queued.append.data), queued.memory)
        self._queue.append(queued)
        self._changed.set()

    def wake(self) -> None:
        """Says that appends of the other lane have finished."""
        if self._queue:
            self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if ready := self._take_ready():
                await self._committer.commit(ready)
                for queued in ready:
                    self._budget.note_finished(len(queued.append.data), queued.memory)
                self._finished(ready)

    def _take_ready(self) -> list[QueuedAppend]:
        ready: dict[QueuedAppend, None] = {}
        waiting = []
        for queued in self._queue:
            if all(earlier.done or earlier in ready for earlier in queued.after):
                ready[queued] = None
            else:
                waiting.append(queued)
        self._queue = waiting
        return list(ready)
