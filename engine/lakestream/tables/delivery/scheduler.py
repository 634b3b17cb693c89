"""Decides which tables get a delivery attempt, and when.

Invariants:
- A table at rest costs a row of a survey each interval, and nothing in its catalog. One
  statement each tick finds all tables that lack records.
- Attempts are limited for each connection to a catalog, so a dead one delays only its own tables.
- Nothing here is needed for correctness: any number of compactors may run it, and any may stop.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from lakestream.api.catalog import Catalog
from lakestream.api.errors import LakestreamError, MustStop, StoreUnavailable
from lakestream.api.policy import Framework, StartPosition
from lakestream.api.status import MaterializationState as State
from lakestream.api.tables import MAIN, DeclaredTable, stream_id_of, tables_of
from lakestream.runtime.backoff import Backoff
from lakestream.runtime.tasks import stop
from lakestream.tables import sql
from lakestream.tables.delivery import health, metrics
from lakestream.tables.delivery.attempt import AttemptResult, DeliveryAttempt
from lakestream.tables.delivery.internal_topics import program_by_name
from lakestream.tables.delivery.progress import settings_of
from lakestream.tables.misfits import Excess
from lakestream.tables.state import digest
from lakestream.tables.toolkit.settings import retries_of

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_AT_ONCE = 4  # Attempts, for each connection to a catalog.
_TICK_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 60.0
_CHECK_SECONDS = (1.0, 30.0)  # The least and the most time between checks of a catalog.


class _Declared(NamedTuple):
    table: DeclaredTable
    settings: str
    named_as_internal: bool


@dataclass
class _Scheduled:
    """A table whose attempt is under way, or that waits for its next one."""

    settings: str
    upkeep_due: bool
    again: bool = False  # It was asked for again after its attempt began.
    changed: asyncio.Event = field(default_factory=asyncio.Event)  # Its settings were edited.


class Materializer:
    """Keeps the tables of all streams up to date, and checks the health of their catalogs."""

    def __init__(self, attempt: DeliveryAttempt) -> None:
        self._metadata, self._catalog = attempt.metadata, attempt.catalog
        self._attempt, self._sinks = attempt, attempt.sinks
        self._interval, self._tick = attempt.interval, min(_TICK_SECONDS, attempt.interval)
        self._stopped_backoff = Backoff(self._interval, cap=_LONGEST_WAIT_SECONDS, jitter=0)
        self._declared: dict[str, _Declared] = {}  # By table key.
        self._followed: dict[int, list[DeclaredTable]] = {}  # By log id, those not paused.
        self._version, self._survey_at = -1, 0.0
        self._scheduled: dict[str, _Scheduled] = {}
        self._slots = defaultdict[str, asyncio.Semaphore](lambda: asyncio.Semaphore(_AT_ONCE))
        self._checks: dict[str, float] = {}  # When each catalog's settings are next checked.
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self) -> None:
        """Schedules until it is cancelled. Attempts that are under way go on until `aclose`."""
        while self._metadata.failure is None:
            await self.step()
            now_ms = self._attempt.clock.now_ms()
            waits = ((rest.until_ms - now_ms) / 1000 for rest in self._attempt.rests.values())
            wait = min((wait for wait in waits if 0 < wait < self._tick), default=self._tick)
            await asyncio.sleep(max(wait, self._tick / 4))

    async def step(self) -> None:
        """Starts the attempts and the catalog checks that are due, without waiting for them."""
        catalog, now = self._catalog.current, time.monotonic()
        if catalog.version != self._version or now >= self._survey_at:
            self._survey_at = now + self._interval
            await self._guarded(self._survey(catalog), "the survey of tables")
        if self._followed:
            await self._guarded(self._follow(), "the look for new records")
        self._check_catalogs(catalog)

    async def aclose(self) -> None:
        await stop(*self._tasks)
        await self._sinks.close()

    async def _survey(self, catalog: Catalog) -> None:
        if catalog.version != self._version:
            self._declared = await asyncio.to_thread(_declare, catalog, self._declared)
            self._version = catalog.version
            self._followed = sql.by_log(
                d.table for d in self._declared.values() if not _framework(d.table).paused
            )
            await self._sinks.close(keep=catalog.table_catalogs)
        current, now_ms = (
            {d.settings for d in self._declared.values()},
            self._attempt.clock.now_ms(),
        )
        self._attempt.rests = {
            settings: rest
            for settings, rest in self._attempt.rests.items()
            if settings in current and now_ms < rest.until_ms
        }
        attempts = await self._metadata.read(sql.last_attempts)
        await self._tidy(catalog, attempts)
        lags = await self._metadata.read(sql.lags, [d.table for d in self._declared.values()])
        self._measure(attempts, lags)
        _measure_misfits(catalog, await self._metadata.read(sql.excesses, catalog))
        for key, declared in self._declared.items():
            if _is_due(declared, last := attempts.get(key), key in lags):
                self._schedule(declared, upkeep_due=bool(last and last.due))

    async def _tidy(self, catalog: Catalog, keys: Collection[str]) -> None:
        """Forgets the tables of dropped streams, and ends retention's wait for removed ones."""
        if gone := [key for key in keys if stream_id_of(key) not in catalog.by_id]:
            known = (await self._catalog.refresh()).by_id
            gone = [key for key in gone if stream_id_of(key) not in known]
            await self._metadata.write(sql.forget, gone, watermark=False)
        several = {
            stream_id_of(key) for key in (*keys, *self._declared) if key not in catalog.by_id
        }
        if streams := [catalog.by_id[id_] for id_ in several if id_ in catalog.by_id]:
            for stream in await self._metadata.read(sql.unsettled, catalog, streams):
                await self._metadata.write(
                    sql.settle, catalog, stream.id, stream.log_ids, watermark=False
                )

    async def _follow(self) -> None:
        """Schedules the tables that lack records, except those that rest."""
        backlogs: Counter[str] = Counter()
        with contextlib.suppress(StoreUnavailable):  # The survey reports it, and less often.
            logs = len(self._catalog.current.by_log)
            backlogs = await self._metadata.read(sql.backlogs, self._followed, logs)
        now_ms = self._attempt.clock.now_ms()
        for key, backlog in backlogs.items():
            declared = self._declared[key]
            rest = self._attempt.rests.get(declared.settings)
            if key not in self._scheduled and not (rest and rest.holds_back(backlog, now_ms)):
                self._schedule(declared, upkeep_due=False)

    def _schedule(self, declared: _Declared, upkeep_due: bool) -> None:
        key = declared.table.key
        if scheduled := self._scheduled.get(key):
            scheduled.again = True
            if scheduled.settings != declared.settings:
                scheduled.settings = declared.settings
                scheduled.changed.set()
        else:
            scheduled = self._scheduled[key] = _Scheduled(declared.settings, upkeep_due)
            self._start(self._serve(key, scheduled))

    async def _serve(self, key: str, scheduled: _Scheduled) -> None:
        """Makes attempts for one table until it is up to date, or no policy gives it any more."""
        failures = stops = 0
        try:
            while declared := self._declared.get(key):
                table = declared.table.resolution
                attempt = self._attempt_once(declared, scheduled, failures)
                result = await self._guarded(attempt, table.full_name) or AttemptResult.STOPPED
                if result in (AttemptResult.DONE, AttemptResult.MORE):
                    failures, stops, scheduled.upkeep_due = 0, 0, False
                    if result == AttemptResult.DONE and not scheduled.again:
                        return
                    continue
                if result == AttemptResult.BUSY:
                    wait = self._tick
                elif result == AttemptResult.RETRY:
                    failures += 1
                    _, wait = retries_of(table.policy)
                else:
                    stops += 1
                    wait = self._stopped_backoff.delay(stops)
                with contextlib.suppress(TimeoutError):
                    await self._wait_for_edit(scheduled, wait)
                    failures = stops = 0
        finally:
            del self._scheduled[key]

    async def _attempt_once(
        self, declared: _Declared, scheduled: _Scheduled, failures: int
    ) -> AttemptResult:
        key, _, stream, table = declared.table
        scheduled.again = False
        scheduled.changed.clear()
        shipped = await self._attempt.wait_for_journal(stream)  # Many may, so it takes no slot.
        async with self._slots[digest(table.catalog.name, table.connection)]:
            return await self._attempt.run(key, shipped, failures, scheduled.upkeep_due)

    async def _wait_for_edit(self, scheduled: _Scheduled, timeout: float) -> None:
        await asyncio.wait_for(scheduled.changed.wait(), timeout)

    def _check_catalogs(self, catalog: Catalog) -> None:
        current = {digest(known): known for known in catalog.table_catalogs.values()}
        if self._checks.keys() - current.keys():
            metrics.CATALOG_UP.clear()
        self._checks = {key: self._checks.get(key, 0.0) for key in current}

        async def check(key: str) -> None:
            known = current[key]
            checking = health.check(self._metadata, self._catalog, self._sinks, known)
            await self._guarded(checking, f"the check of table catalog {known.name}")
            least, most = _CHECK_SECONDS
            self._checks[key] = time.monotonic() + min(max(self._interval, least), most)

        for key, due in self._checks.items():
            if due <= time.monotonic():
                self._checks[key] = float("inf")
                self._start(check(key))

    def _measure(self, attempts: dict[str, sql.LastAttempt], lags: dict[str, int]) -> None:
        states: Counter[tuple[str, State]] = Counter()
        worst: dict[str, int] = {}
        for key, declared in self._declared.items():
            table = declared.table.resolution
            state = last.state if (last := attempts.get(key)) else State.PENDING
            states[table.catalog.name, state] += 1
            lag = 0 if state == State.PAUSED else lags.get(key, 0)
            worst[table.catalog.name] = max(worst.get(table.catalog.name, 0), lag)
        metrics.LAG.clear()
        metrics.STREAMS.clear()
        for name, seconds in worst.items():
            metrics.LAG.labels(name).set(seconds)
            for state in State:
                metrics.STREAMS.labels(name, state).set(states[name, state])

    def _start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _guarded(self, coroutine: Coroutine[Any, Any, _T], what: str) -> _T | None:
        """Logs a failure and returns None in its place, so that the scheduler goes on."""
        try:
            return await coroutine
        except MustStop:
            pass  # The engine reports it, and ends the process.
        except LakestreamError as error:
            logger.warning("%s waits: %s", what, self._sinks.redactor.describe(error))
        except Exception:
            logger.exception("%s failed, and will be tried again", what)
        return None


def _declare(catalog: Catalog, before: dict[str, _Declared]) -> dict[str, _Declared]:
    """The tables of all streams. Those that did not change keep their digest."""
    declared = {}
    for stream in catalog.streams.values():
        for table in tables_of(catalog, stream):
            known = before.get(table.key)
            if known is None or known.table != table:
                internal = table.policy_name == MAIN and bool(program_by_name(stream))
                known = _Declared(table, settings_of(table), internal)
            declared[table.key] = known
    return declared


def _measure_misfits(catalog: Catalog, excesses: dict[str, list[Excess]]) -> None:
    """Exports the highest shares, each with its commonest fault."""
    found = [
        (excess, catalog.by_id[stream_id_of(key)])
        for key, some in excesses.items()
        for excess in some
    ]
    found.sort(key=lambda pair: (-pair[0].share, pair[1].id))
    metrics.MISFITS.clear()
    # Two tables of a stream may have the same labels, and the higher share must be the last set.
    for excess, stream in reversed(found[: metrics.MAX_MISFIT_SERIES]):
        name, fault = f"{stream.namespace}/{stream.logical_name}", excess.faults[0]
        metrics.MISFITS.labels(name, excess.kind, fault.field, fault.hint).set(excess.share)


def _framework(table: DeclaredTable) -> Framework:
    return table.resolution.policy.framework or Framework()


def _is_due(declared: _Declared, last: sql.LastAttempt | None, behind: bool) -> bool:
    """Whether anything but new records calls for an attempt."""
    framework = _framework(declared.table)
    if last is None:
        # Until it has a record, only a start to fix or a table to empty is worth an attempt.
        if (
            framework.start_position == StartPosition.LATEST
            or declared.table.resolution.policy.rebuild_token
        ):
            return True
        return declared.named_as_internal or behind or declared.table.stream.redrives > 0
    if last.settings != declared.settings:
        return True
    return not framework.paused and last.due
