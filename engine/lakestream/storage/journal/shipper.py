"""Decides when this process ships a cut, and lets callers wait until the bucket has their changes.

Every process watches the outbox, so the journal needs no particular role. Each waits a little
longer than those that are better placed, and so one of them does the work.
"""

import asyncio
import contextlib
import math
import time
from typing import NamedTuple

from prometheus_client import Gauge

from lakestream.api.errors import Closed, StoreUnavailable
from lakestream.metadata import migrations
from lakestream.metadata.journal import position, triggers
from lakestream.metadata.journal.position import Backlog, Position
from lakestream.metadata.store import MetadataStore
from lakestream.objects.space import DiskReserve
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import repeat
from lakestream.storage.journal import segments
from lakestream.storage.options import EngineOptions

INTERVAL: float = 1  # Seconds between cuts, and between looks at the outbox.
_WAITERS_LOOK = 0.1  # While a caller waits, and another process is to ship.
_WAIT_SECONDS = 20
# How much later a process ships, by whether it is preferred, and whether it shipped the last cut.
_DEFERENCE = {(True, True): 0, (True, False): 0.1, (False, True): 0.2, (False, False): 0.5}

LAG = Gauge("lakestream_journal_lag_seconds", "How long a change has waited for a cut.")
LAST_CUT = Gauge("lakestream_journal_cut_timestamp_seconds", "When the newest cut was taken.")
LAST_CHECKPOINT = Gauge(
    "lakestream_journal_checkpoint_timestamp_seconds", "When the newest checkpoint was stored."
)


class _Waiter(NamedTuple):
    done: "asyncio.Future[None]"
    at_once: bool
    txn: int = 0  # The last transaction that it waits for.


class Shipper:
    """One process's part in keeping the journal."""

    def __init__(
        self,
        metadata: MetadataStore,
        objects: ObjectStore,
        options: EngineOptions,
        volume: DiskReserve | None = None,
    ) -> None:
        self.preferred = False  # No client waits for this process.
        self.position = Position()  # As of the last look.
        self.behind_since = math.inf  # On the monotonic clock: since when a change has waited.
        self.volume = volume  # Of an object store that is a folder.
        # For inline bytes until the next cut. Nothing is deleted while a cut does not fit.
        self.room = math.inf
        self._metadata, self._objects, self._patience = metadata, objects, options.journal_patience
        self._new: list[_Waiter] = []
        self._waiting: list[_Waiter] = []
        self._wake = asyncio.Event()
        self._own_cut, self._stopped = -1, False
        self._retry_at = 0.0

    async def wait(self, *, at_once: bool = False) -> None:
        """Returns once the bucket has all that was committed before the call, if the journal is on.

        `at_once` takes a cut for it, and otherwise it waits for the next.
        """
        if self._stopped:
            raise self._metadata.failure or Closed("the engine is closed")
        done = asyncio.get_running_loop().create_future()
        self._new.append(_Waiter(done, at_once))
        self._wake.set()
        try:
            await asyncio.wait_for(done, _WAIT_SECONDS)
        except TimeoutError:
            raise StoreUnavailable("the journal does not reach the object store in time") from None

    async def run(self) -> None:
        # It goes on growing while an upload hangs.
        LAG.set_function(lambda: max(time.monotonic() - self.behind_since, 0))
        try:
            await repeat("shipping the journal", 0, self._turn)
        finally:
            self._stopped = True
            self._fail(self._metadata.failure or Closed("the engine is closed"))

    async def _turn(self) -> None:
        if (pause := self._retry_at - time.monotonic()) > 0:
            await self._sleep(pause)
        self._wake.clear()
        try:
            pause = await self._step()
        except Exception as error:
            self._retry_at = time.monotonic() + INTERVAL
            self._fail(error)
            raise
        if pause > 0:
            await self._sleep(pause)

    async def _sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._wake.wait()

    async def _step(self) -> float:
        """Looks at the outbox, ships it if that is due, and says how long to pause."""
        metadata, known = self._metadata, len(self._new)
        assert metadata.identity
        backlog = await metadata.read(position.backlog)
        self._note(backlog, known)
        if (
            self.position.triggers < migrations.NEWEST
            and metadata.identity.format >= triggers.FORMAT
        ):
            while await metadata.write(triggers.install_next, watermark=bool):
                pass
        if backlog.since is None:
            return INTERVAL
        if (wait := self._until_due(backlog)) > 0:
            return min(wait, _WAITERS_LOOK if self._waiting else INTERVAL)
        cluster_id = metadata.identity.cluster_id
        if await segments.ship(metadata, self._objects, cluster_id, metadata.check_fence):
            self._own_cut = self.position.cut + 1
        return 0

    def _note(self, backlog: Backlog, known: int) -> None:
        """Takes in a look, which began after the first `known` new waiters had come."""
        if self.volume and (backlog.since is None or backlog.position.cut != self.position.cut):
            self.room = self.volume.allowance()
        self.position = backlog.position
        self.behind_since = math.inf if backlog.since is None else time.monotonic() - backlog.lag
        LAST_CUT.set(self.position.cut_time / 1000)
        LAST_CHECKPOINT.set(self.position.checkpoint_time / 1000)
        self._waiting += [waiter._replace(txn=backlog.last or 0) for waiter in self._new[:known]]
        del self._new[:known]
        for done, _, txn in self._waiting:
            if not done.done() and (backlog.first is None or backlog.first > txn):
                done.set_result(None)
        self._waiting = [waiter for waiter in self._waiting if not waiter.done.done()]

    def _until_due(self, backlog: Backlog) -> float:
        age = (backlog.now - self.position.cut_time) / 1000
        age = math.inf if age < 0 else age  # The database's clock was set back.
        if backlog.uploading:
            return _WAITERS_LOOK / 4 if self._waiting else INTERVAL / 2
        if any(waiter.at_once for waiter in self._waiting):
            return 0
        deference = _DEFERENCE[self.preferred, self._own_cut == self.position.cut]
        wait = max(INTERVAL - age, -backlog.lag) + deference
        return min(wait, self._patience - age) if self._waiting else wait

    def _fail(self, error: Exception) -> None:
        for done, *_ in (*self._waiting, *self._new):
            if not done.done():
                done.set_exception(error)
        self._waiting, self._new = [], []
