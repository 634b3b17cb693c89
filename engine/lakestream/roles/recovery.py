"""Holds a role back while its database is empty or behind, and recovers that if it is asked to.

A pod that exited instead would come back only after Kubernetes' restart back-off.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from lakestream.api.errors import BehindTheJournal, LakestreamError, StoreUnavailable
from lakestream.api.owners import cluster_of
from lakestream.metadata import migrations
from lakestream.metadata.cluster import identity, owner
from lakestream.metadata.cluster.identity import LEAP, ClusterRow
from lakestream.metadata.journal import position
from lakestream.repair.plan import plan_recovery
from lakestream.repair.recover import JournalDamaged, recover, refuse_damage
from lakestream.repair.report import plan_lines
from lakestream.repair.stores import open_unpaired
from lakestream.roles.recovery_state import SKIP_DAMAGE, RecoveryState, Stage, asks_for
from lakestream.roles.settings import ProcessSettings
from lakestream.runtime.backoff import Backoff
from lakestream.storage.cluster.pairing import Marker, read_marker, require_cuts_after
from lakestream.storage.engine import Engine
from lakestream.storage.formats import journal

logger = logging.getLogger(__name__)

POLL_SECONDS: float = 2
RETRY = Backoff(first=5, factor=2, cap=120)  # Each attempt reads the whole journal.
_PROGRESS_SECONDS = 5
_IN_USE_SECONDS = 60


async def await_recovery(settings: ProcessSettings, on_wait: Callable[[str], None]) -> None:
    """Returns when no recovery is due: one has ended, or it could not help.

    `on_wait` is told the cause whenever that changes.
    """
    async with open_unpaired(metadata=settings.metadata, storage=settings.storage) as engine:
        await _Vigil(engine, settings, on_wait).keep()


class _Vigil:
    """Watches one pair of stores. It writes to them only for the recovery that it was asked for."""

    def __init__(
        self, engine: Engine, settings: ProcessSettings, on_wait: Callable[[str], None]
    ) -> None:
        self._engine, self._settings, self._on_wait = engine, settings, on_wait
        self._said = ""
        self._failure: RecoveryState | None = None
        self._failures, self._retry_at = 0, 0.0
        self._cut: int | None = None
        self._cut_moved_at = self._progress_at = -math.inf

    async def keep(self) -> None:
        while True:
            try:
                if await self._step():
                    return
            except StoreUnavailable as error:
                self._say(str(error))
            await asyncio.sleep(POLL_SECONDS)

    async def _step(self) -> bool:
        """Looks once, and says whether the wait is over."""
        engine = self._engine
        marker = await read_marker(engine.objects)  # First, as the database's watermark is ahead.
        row, migrated = await engine.metadata.read(identity.inspect)
        if marker is None or (row and row.identity.cluster_id != marker.cluster_id):
            return True
        if (lack := await self._lack(marker, row, migrated)) is None:
            return True
        if row or migrated:
            await self._check_owner()
        token = marker.recovery_token
        if row is None and not await journal.listed(engine.objects, journal.CHECKPOINTS):
            self._say(
                f"{lack}, which has no journal to fill it from: use that cluster's database, "
                "restore a backup of it, or choose an empty storage prefix"
            )
        elif not asks_for(self._settings.recover, token):
            self._say(RecoveryState(token, Stage.NEEDED, lack + self._sign_of_life(marker)))
        elif self._failure and time.monotonic() < self._retry_at:
            self._say(self._failure)
        else:
            return await self._attempt(token)
        return False

    async def _lack(self, marker: Marker, row: ClusterRow | None, migrated: bool) -> str | None:
        """Says how the database falls short of the bucket, if it does."""
        if row is None:
            return f"the database is empty, and the bucket holds cluster {marker.cluster_id}"
        if not row.identity.watermark and marker.watermark > LEAP:
            return "a recovery has begun to fill the database, and has not ended"
        if marker.watermark - row.identity.watermark > LEAP // 2:
            return "the database is behind the bucket, where a recovery has fenced it off"
        behind = "the database is behind the bucket, as after a restore or a failover"
        if row.identity.watermark < marker.watermark:
            return behind
        if not migrated:
            return None
        metadata = self._engine.metadata
        try:
            at = await metadata.read(position.load)
            await require_cuts_after(at.cut, metadata, self._engine.objects)
        except BehindTheJournal:
            return behind
        return None

    def _sign_of_life(self, marker: Marker) -> str:
        """Only a process with a database that lacks nothing moves the marker's cut."""
        if self._cut not in (None, marker.cut):
            self._cut_moved_at = time.monotonic()
        self._cut = marker.cut
        in_use = time.monotonic() - self._cut_moved_at < _IN_USE_SECONDS
        return "; processes on another database are writing to that bucket now" if in_use else ""

    async def _check_owner(self) -> None:
        own, holder = self._settings.owner, await self._engine.metadata.read(owner.holder)
        if own and holder and holder != own.name and not own.may_succeed(holder):
            raise owner.StoresInUse(
                f"{owner.in_use(owner.LEASE, holder)}, and only that may recover them; to replace "
                f"it, delete it and set spec.takeOverFrom: {cluster_of(holder)}"
            )

    async def _attempt(self, token: str) -> bool:
        try:
            return await self._recover(token)
        except LakestreamError as error:
            stage = Stage.DAMAGED if isinstance(error, JournalDamaged) else Stage.FAILED
            self._failure = RecoveryState(token, stage, str(error))
        self._failures += 1
        self._retry_at = time.monotonic() + RETRY.delay(self._failures)
        self._say(self._failure)
        return False

    async def _recover(self, token: str) -> bool:
        skip_damage = self._settings.recover == token + SKIP_DAMAGE
        doing = ""

        def progress(what: str, done: int, total: int) -> None:
            nonlocal doing
            if what != doing or time.monotonic() - self._progress_at >= _PROGRESS_SECONDS:
                doing, self._progress_at = what, time.monotonic()
                detail = f"{what}: {done} of {total}" if total > 1 else what
                self._say(RecoveryState(token, Stage.RUNNING, detail), logging.INFO)

        def quietly(_what: str, _done: int, _total: int) -> None:
            """Until a plan shows that the last failure is mended, that stays what is said."""

        planning = quietly if self._failure else progress
        planning("Making a plan", 0, 1)
        # A recovery pairs its engine with the stores, so each attempt has its own.
        stores = open_unpaired(metadata=self._settings.metadata, storage=self._settings.storage)
        async with stores as engine:
            plan = await plan_recovery(engine, progress=planning)
            if plan is None or plan.marker.recovery_token != token:
                return False  # Somebody else has recovered it meanwhile.
            for line in plan_lines(plan, engine.catalog.current):
                logger.info("%s", line)
            refuse_damage(plan.source, skip_damage)
            await self._claim(engine)
            report = await recover(engine, plan, skip_damage=skip_damage, progress=progress)
        for line in ("What was done:", *report.lines(), f"Recovery {token} is complete"):
            logger.info("%s", line)
        return True

    async def _claim(self, engine: Engine) -> None:
        """The journal names no owner, so the first to start on a rebuilt database would be that."""
        if own := self._settings.owner:
            write = engine.metadata.write
            await write(migrations.migrate, watermark=False)
            await write(owner.claim, own.name, None, watermark=False)
            await self._check_owner()
            if own.uid:
                await write(owner.claim, own.uid, None, owner.uid_lease(own.name), watermark=False)

    def _say(self, cause: RecoveryState | str, level: int = logging.WARNING) -> None:
        if str(cause) != self._said:
            self._said = str(cause)
            logger.log(level, "%s", self._said)
            self._on_wait(self._said)
