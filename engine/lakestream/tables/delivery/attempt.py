"""A visit to a stream from lease to status: what is tried, and what each failure means."""

import contextlib
import logging
import traceback
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto

from lakestream.api.capabilities import refused_in_policy
from lakestream.api.errors import LakestreamError, LeaseLost, MustStop
from lakestream.api.logs import Bounds
from lakestream.api.policy import TableRetention
from lakestream.api.resolution import Resolution, asked_for, may_write
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import Framing, Stream
from lakestream.schemas.errors import ForeignSubject, InvalidSchema
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.engine import Engine
from lakestream.tables.delivery import internal_topics, metrics
from lakestream.tables.delivery.block_budget import BlockBudget
from lakestream.tables.delivery.commit_loop import Delivery, Job
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.sink import CommitConflict, SinkError, TableUnusable
from lakestream.tables.sinks.pool import SinkPool, capabilities_of
from lakestream.tables.sql import table_of
from lakestream.tables.toolkit.settings import directives_of, retries_of

log = logging.getLogger(__name__)


class Outcome(Enum):
    DONE = auto()
    MORE = auto()  # Records are left.
    BUSY = auto()  # Another worker has the stream.
    RETRY = auto()  # It failed, and the policy's retries are not used up.
    STOPPED = auto()  # DEGRADED or SUSPENDED.


class DeliveryAttempt:
    def __init__(self, engine: Engine, registry: SchemaRegistry, catalogs: SinkPool) -> None:
        self._engine = engine
        self._registry = registry
        self._catalogs = catalogs
        self._budget = BlockBudget()

    async def visit(self, stream_id: str, failures: int, idle: bool) -> Outcome:
        """`failures` counts the failed visits just before. Raises only if the stores do."""
        async with self._engine.leases.hold(f"table/{stream_id}") as lease:
            if lease is None:
                return Outcome.BUSY
            # The worker before this one may have seen a newer policy; a rebuild must not be undone.
            await self._engine.catalog.refresh()
            catalog = self._engine.catalog.current
            stream = catalog.by_id.get(stream_id)
            table = table_of(catalog, stream) if stream else None
            if stream is None or table is None:
                return Outcome.DONE
            ledger = await ProgressTracker.open(self._engine, lease, stream, table)
            try:
                return await self._deliver(stream, table, ledger, idle)
            except MustStop:
                raise
            except LeaseLost:
                pass
            except Exception as error:
                with contextlib.suppress(LeaseLost):
                    return await self._failed(table, ledger, error, failures)
            finally:
                self._budget.release()
        return Outcome.BUSY

    async def _deliver(
        self, stream: Stream, table: Resolution, ledger: ProgressTracker, idle: bool
    ) -> Outcome:
        bounds = await ledger.bounds()
        if await self._is_internal(stream, ledger, bounds):
            return Outcome.DONE
        if stream.schema.framing is Framing.NONE:
            # These bounds may hold records of a definition that came after this one.
            await self._engine.catalog.refresh()
            if self._engine.catalog.current.by_id.get(stream.id) != stream:
                return Outcome.MORE
        job = await _job(stream, table)
        await ledger.fix_origin(job.wanted, bounds)
        if job.wanted.paused:
            # A paused table deletes nothing, and an edit's grace period begins when it goes on.
            retention = ledger.progress.retention or TableRetention()
            await ledger.save(state=State.PAUSED, message="", retention=retention, deferred=None)
            return Outcome.DONE
        job = replace(job, wanted=job.wanted.with_retention(ledger.retention_in_force()))
        decoders = Decoders(self._registry, stream, job.wanted.debezium)
        async with self._catalogs.using(table.catalog, table.policy.connection_overrides) as sink:
            delivery = Delivery(self._engine, job, ledger, sink, decoders)
            more = await delivery.run(bounds, self._budget)
            progress, message = ledger.progress, ""
            try:
                await delivery.upkeep(idle)
            except CommitConflict:
                pass
            except Exception as error:
                # The rows are in; the next commit brings another try.
                message = f"the table's upkeep failed: {self._catalogs.describe(error)}"
                metrics.FAILURES.labels(table.catalog.name, "upkeep").inc()
                log.warning("%s: %s", table.full_name, message)
        started = progress.generation or progress.dead_letters or progress.skipped
        await ledger.save(state=State.RUNNING if started else State.PENDING, message=message)
        return Outcome.MORE if more else Outcome.DONE

    async def _is_internal(
        self, stream: Stream, ledger: ProgressTracker, bounds: Mapping[int, Bounds]
    ) -> bool:
        """Marks a topic that no baseline should give a table. A table that exists goes on."""
        engine, program = self._engine, ""
        baseline = engine.catalog.current.baseline(stream.namespace)
        if not ledger.progress.version and not asked_for(baseline, stream):
            program = await internal_topics.program_of(engine, stream, bounds)
        if program != stream.internal_to:
            await engine.catalog.edit(lambda d: d.update_stream(stream, internal_to=program))
        if program:
            log.info("topic %s is internal to %s, and gets no table", stream.topic, program)
        return bool(program)

    async def _failed(
        self, table: Resolution, ledger: ProgressTracker, error: Exception, failures: int
    ) -> Outcome:
        message, before = self._catalogs.describe(error), ledger.progress
        state, kind = State.DEGRADED, "unavailable"
        if isinstance(error, TableUnusable | InvalidSchema | ForeignSubject):
            state, kind = State.SUSPENDED, "suspended"
        elif isinstance(error, CommitConflict):
            kind = "conflict"
        metrics.FAILURES.labels(table.catalog.name, kind).inc()
        if state == State.DEGRADED and failures < retries_of(table.policy)[0]:
            log.info("%s: trying again after: %s", table.full_name, message)
            return Outcome.RETRY
        await ledger.save(state=state, message=message)
        if (state, message) != (before.state, before.message):
            log.warning("%s is %s: %s", table.full_name, state, message)
            if not isinstance(error, SinkError | LakestreamError):
                log.debug("%s", self._catalogs.blank("".join(traceback.format_exception(error))))
        return Outcome.STOPPED


async def _job(stream: Stream, table: Resolution) -> Job:
    catalog = table.catalog
    able = await capabilities_of(catalog.type)
    if refusals := refused_in_policy(catalog.type, table.policy, stream.policy, able):
        raise TableUnusable("; ".join(map(str, refusals)))
    if not may_write(catalog, stream.namespace, table.table.namespace):
        raise TableUnusable(
            f"the access of TableCatalog {catalog.name} does not let namespace {stream.namespace} "
            f"write to the table namespace {table.table.namespace}"
        )
    wanted = directives_of(table.policy, able)
    if wanted.dlq_topic and wanted.dlq_topic == stream.topic:
        raise TableUnusable("framework.errorHandling.dlqTopic: it is the stream's own topic")
    return Job(stream, table, wanted, able.atomic)
