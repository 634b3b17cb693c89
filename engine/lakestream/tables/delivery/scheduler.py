"""Decides which streams to visit, and when.

Invariants:
- A stream at rest costs two rows of a survey each interval, and nothing in its table's catalog.
- Each connection to a catalog has turns of its own, so a dead one delays only its own streams.
- Nothing here is needed for correctness: any number of these may run, and any may stop.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Coroutine, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lakestream.api.catalog import Catalog
from lakestream.api.errors import LakestreamError, MustStop
from lakestream.api.policy import Framework, StartPosition
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import Stream
from lakestream.runtime.tasks import stop
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.engine import Engine
from lakestream.tables import sql as materializations
from lakestream.tables.delivery import health, metrics
from lakestream.tables.delivery.attempt import DeliveryAttempt, Outcome
from lakestream.tables.delivery.internal_topics import program_by_name
from lakestream.tables.delivery.progress import settings_of
from lakestream.tables.sinks.pool import SinkPool
from lakestream.tables.sql import LastAttempt, digest, table_of
from lakestream.tables.toolkit.settings import retries_of

log = logging.getLogger(__name__)

_TURNS = 4
_TICK_SECONDS = 1.0
_LONGEST_WAIT_SECONDS = 60.0
_CHECK_SECONDS = (1.0, 30.0)


class _Declared(NamedTuple):
    stream: Stream
    table: Resolution
    settings: str


@dataclass
class _Work:
    """A stream that is being visited, or waits to be again."""

    settings: str
    idle: bool
    again: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Materializer:
    def __init__(
        self,
        engine: Engine,
        registry: SchemaRegistry,
        *,
        interval: float,
        secrets: Path | None = None,
    ) -> None:
        self._engine = engine
        self._interval = interval
        self._catalogs = SinkPool(engine, secrets)
        self._visitor = DeliveryAttempt(engine, registry, self._catalogs)
        self._declared: dict[str, _Declared] = {}
        self._version = -1
        self._work: dict[str, _Work] = {}
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(_TURNS))
        self._checks: dict[str, float] = {}  # When each catalog's settings are next checked.
        self._tasks: set[asyncio.Task[None]] = set()

    def wake(self, log_ids: Iterable[int]) -> None:
        """These logs have been compacted further."""
        by_log = self._engine.catalog.current.by_log
        for stream_id in {by_log[log_id].id for log_id in log_ids if log_id in by_log}:
            declared = self._declared.get(stream_id)
            if declared and not _framework(declared.table).paused:
                self._schedule(declared, idle=False)

    async def run(self) -> None:
        """Until it is cancelled. Visits that are under way go on until `aclose`."""
        sweep_at = 0.0
        while self._engine.metadata.failure is None:
            catalog, now = self._engine.catalog.current, time.monotonic()
            if catalog.version != self._version or now >= sweep_at:
                sweep_at = now + self._interval
                await self._guarded(self._sweep(catalog), "the survey of tables")
            self._check_catalogs(catalog)
            await asyncio.sleep(min(_TICK_SECONDS, self._interval))

    async def run_once(self) -> None:
        """Checks every catalog, and visits every stream that is due until it is done or stopped."""
        await self._engine.catalog.refresh()
        catalog = self._engine.catalog.current
        for known in catalog.table_catalogs.values():
            await health.check(self._engine, self._catalogs, known)
        for declared, idle in await self._due(catalog):
            failures, outcome = 0, Outcome.MORE
            while outcome in (Outcome.MORE, Outcome.RETRY):
                outcome = await self._visitor.visit(declared.stream.id, failures, idle)
                failures = failures + 1 if outcome == Outcome.RETRY else 0

    async def aclose(self) -> None:
        await stop(*self._tasks)
        await self._catalogs.close()

    async def _sweep(self, catalog: Catalog) -> None:
        for declared, idle in await self._due(catalog):
            self._schedule(declared, idle)

    async def _due(self, catalog: Catalog) -> list[tuple[_Declared, bool]]:
        """The streams to visit, each with whether its upkeep is due."""
        if catalog.version != self._version:
            self._declared = await asyncio.to_thread(_declare, catalog, self._declared)
            self._version = catalog.version
            await self._catalogs.close(keep=catalog.table_catalogs)
        visits, behind = await self._engine.metadata.read(materializations.survey)
        if gone := visits.keys() - catalog.by_id.keys():
            await self._engine.catalog.refresh()
            gone -= self._engine.catalog.current.by_id.keys()
            await self._engine.metadata.write(materializations.forget, gone, watermark=False)
        await self._measure(visits, behind)
        return [
            (declared, bool(visit and visit.due))
            for stream_id, declared in self._declared.items()
            if _is_due(declared, visit := visits.get(stream_id), behind)
        ]

    def _schedule(self, declared: _Declared, idle: bool) -> None:
        if work := self._work.get(declared.stream.id):
            work.again = True
            if work.settings != declared.settings:
                work.settings = declared.settings
                work.changed.set()
        else:
            work = self._work[declared.stream.id] = _Work(declared.settings, idle)
            self._start(self._serve(declared.stream.id, work))

    async def _serve(self, stream_id: str, work: _Work) -> None:
        failures = stops = 0
        try:
            while declared := self._declared.get(stream_id):
                table = declared.table
                async with self._turns[digest(table.catalog.name, table.connection)]:
                    work.again = False
                    work.changed.clear()
                    visit = self._visitor.visit(stream_id, failures, work.idle)
                    outcome = await self._guarded(visit, table.full_name) or Outcome.STOPPED
                if outcome in (Outcome.DONE, Outcome.MORE):
                    failures, stops, work.idle = 0, 0, False
                    if outcome == Outcome.DONE and not work.again:
                        return
                    continue
                if outcome == Outcome.BUSY:
                    wait = min(_TICK_SECONDS, self._interval)
                elif outcome == Outcome.RETRY:
                    failures, wait = failures + 1, retries_of(table.policy)[1]
                else:
                    wait = min(self._interval * 2 ** min(stops, 16), _LONGEST_WAIT_SECONDS)
                    stops += 1
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(work.changed.wait(), wait)
                    failures = stops = 0
        finally:
            del self._work[stream_id]

    def _check_catalogs(self, catalog: Catalog) -> None:
        current = {digest(known): known for known in catalog.table_catalogs.values()}
        if self._checks.keys() - current.keys():
            metrics.CATALOG_UP.clear()
        self._checks = {key: self._checks.get(key, 0.0) for key in current}

        async def check(key: str) -> None:
            known = current[key]
            checking = health.check(self._engine, self._catalogs, known)
            await self._guarded(checking, f"the check of table catalog {known.name}")
            least, most = _CHECK_SECONDS
            self._checks[key] = time.monotonic() + min(max(self._interval, least), most)

        for key, due in self._checks.items():
            if due <= time.monotonic():
                self._checks[key] = float("inf")
                self._start(check(key))

    async def _measure(self, visits: dict[str, LastAttempt], behind: dict[int, bool]) -> None:
        states: Counter[tuple[str, State]] = Counter()
        watched: dict[int, str] = {}
        for stream_id, (stream, table, _) in self._declared.items():
            state = visit.state if (visit := visits.get(stream_id)) else State.PENDING
            states[table.catalog.name, state] += 1
            if state != State.PAUSED:
                watched |= {i: table.catalog.name for i in stream.log_ids if i in behind}
        lags = await self._engine.metadata.read(materializations.lags, watched) if watched else {}
        worst = dict.fromkeys((name for name, _ in states), 0)
        for log_id, seconds in lags.items():
            worst[watched[log_id]] = max(worst[watched[log_id]], seconds)
        metrics.LAG.clear()
        metrics.STREAMS.clear()
        for name, seconds in worst.items():
            metrics.LAG.labels(name).set(seconds)
            for state in State:
                metrics.STREAMS.labels(name, state).set(states[name, state])

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _guarded(
        self, work: Coroutine[Any, Any, Outcome | None], what: str
    ) -> Outcome | None:
        try:
            return await work
        except MustStop:
            pass  # The engine reports it, and ends the process.
        except LakestreamError as error:
            log.warning("%s waits: %s", what, self._catalogs.describe(error))
        except Exception:
            log.exception("%s failed, and will be tried again", what)
        return None


def _declare(catalog: Catalog, before: dict[str, _Declared]) -> dict[str, _Declared]:
    declared = {}
    for stream in catalog.streams.values():
        if table := table_of(catalog, stream):
            known = before.get(stream.id)
            if known is None or (known.stream, known.table) != (stream, table):
                known = _Declared(stream, table, settings_of(stream, table))
            declared[stream.id] = known
    return declared


def _framework(table: Resolution) -> Framework:
    return table.policy.framework or Framework()


def _is_due(declared: _Declared, visit: LastAttempt | None, behind: dict[int, bool]) -> bool:
    log_ids, framework = declared.stream.log_ids, _framework(declared.table)
    if visit is None:
        # Until it has a record, only a start to fix or a table to empty makes a visit worth it.
        fixed = framework.start_position != StartPosition.LATEST
        waits = fixed and not declared.table.policy.rebuild_token
        return (
            not waits
            or bool(program_by_name(declared.stream))
            or any(log_id in behind for log_id in log_ids)
        )
    if visit.settings != declared.settings:
        return True
    return not framework.paused and (visit.due or any(map(behind.get, log_ids)))
