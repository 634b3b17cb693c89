"""One attempt to bring a stream's table up to date: its lease, its failures and its status."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from lakestream.api import zero_copy
from lakestream.api.capabilities import refused_in_policy
from lakestream.api.errors import LakestreamError, LeaseLost, MustStop
from lakestream.api.logs import Bounds
from lakestream.api.policy import TableRetention, WriteMode
from lakestream.api.resolution import Resolution, asked_for, may_write
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import Framing, SchemaType, Stream
from lakestream.api.tables import MAIN, table_at
from lakestream.api.units import INT64_MAX
from lakestream.metadata.log import locate
from lakestream.metadata.store import MetadataStore
from lakestream.schemas.errors import ForeignSubject, InvalidSchema
from lakestream.schemas.source import SchemaRegistry
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.cluster.leases import Leases
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.logs import Logs
from lakestream.storage.read.reader import LogReader
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery import internal_topics, metrics, rebuild, siblings
from lakestream.tables.delivery.block_budget import BlockBudget
from lakestream.tables.delivery.commit_loop import CommitLoop, StoppedAtRecord
from lakestream.tables.delivery.progress import ProgressTracker, Rest, settings_of
from lakestream.tables.delivery.redrive import rounds
from lakestream.tables.delivery.sharing import SharedBlocks
from lakestream.tables.delivery.stream_tables import StreamTables
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.sink import CommitConflict, SinkError, TableUnusable
from lakestream.tables.sinks.pool import SinkPool, capabilities_of
from lakestream.tables.toolkit.settings import EffectivePolicy, effective_policy, retries_of

logger = logging.getLogger(__name__)


class AttemptResult(Enum):
    """How an attempt ended, which tells the scheduler when to make the next."""

    DONE = auto()
    MORE = auto()  # Records are left.
    BUSY = auto()  # Another compactor has the table's lease.
    RETRY = auto()  # It failed, and the policy's retries are not used up.
    STOPPED = auto()  # The table is DEGRADED or SUSPENDED.


class Shipped(NamedTuple):
    """How far a stream's logs had come at one moment, all of which the journal has.

    A table takes no more. A recovery gives later records new offsets, and it would have them twice.
    """

    read_ms: int
    ends: dict[int, int]  # Stable offsets, by log id.


@dataclass
class DeliveryAttempt:
    """Makes attempts for any table, each under that table's lease. Several may run at once."""

    cluster_id: str
    metadata: MetadataStore
    clock: DatabaseClock
    catalog: CatalogCache
    leases: Leases
    reader: LogReader
    scanner: LogScanner
    logs: Logs
    registry: SchemaRegistry
    sinks: SinkPool
    rewriter: Rewriter
    interval: float  # Between the commits of a table whose policy sets none, in seconds.
    # What a table's last attempt here found, which spares the scheduler idle attempts. The key is
    # the digest of its settings, since another compactor may be the one to act on an edit.
    rests: dict[str, Rest] = field(default_factory=dict)
    _budget: BlockBudget = field(default_factory=BlockBudget)
    _shared: SharedBlocks = field(default_factory=SharedBlocks)
    _waits: dict[tuple[int, ...], asyncio.Future[Shipped]] = field(default_factory=dict)

    async def wait_for_journal(self, stream: Stream) -> Shipped:
        """The tables of a stream that wait at the same time get the same ends, and stay in step."""
        if (other := self._waits.get(stream.log_ids)) is not None:
            await asyncio.wait([other])
            return await self._shipped(stream) if other.cancelled() else other.result()
        own = self._waits[stream.log_ids] = asyncio.Future[Shipped]()
        try:
            own.set_result(await self._shipped(stream))
        finally:
            own.cancel()
            del self._waits[stream.log_ids]
        return own.result()

    async def _shipped(self, stream: Stream) -> Shipped:
        read_ms, found = (
            self.clock.now_ms(),
            await self.metadata.read(locate.bounds, stream.log_ids),
        )
        await self.metadata.shipped()
        return Shipped(read_ms, {log_id: log.stable for log_id, log in found.items()})

    async def run(
        self, key: str, shipped: Shipped, failures: int, upkeep_due: bool
    ) -> AttemptResult:
        """Makes one attempt, after `failures` failed ones. Raises only if the stores do."""
        async with self.leases.hold(siblings.lease_name(key)) as lease:
            if lease is None:
                return AttemptResult.BUSY
            # The lease's last holder may have seen a newer policy; a rebuild must not be undone.
            catalog = await self.catalog.refresh()
            if (declared := table_at(catalog, key)) is None:
                return AttemptResult.DONE
            taken = await siblings.take_progress(
                self.metadata, self.leases, lease, catalog, declared
            )
            if taken is None:
                return AttemptResult.BUSY
            saved, settings = taken
            level = rebuild.token_level(catalog, declared.stream)
            current = settings_of(declared)
            edited = settings != current
            self.rests.pop(current, None)
            progress = rebuild.carry_over(saved, declared.resolution, level, edited)
            tracker = ProgressTracker(
                self.metadata, self.reader, self.clock, lease, self.catalog, declared, progress
            )
            try:
                return await self._deliver(tracker, shipped, upkeep_due, edited)
            except MustStop:
                raise
            except LeaseLost:
                pass
            except Exception as error:
                with contextlib.suppress(LeaseLost):
                    return await self._failed(tracker, error, failures)
            finally:
                self._budget.release()
        return AttemptResult.BUSY

    async def _deliver(
        self, tracker: ProgressTracker, shipped: Shipped, upkeep_due: bool, edited: bool
    ) -> AttemptResult:
        read_ms = shipped.read_ms
        stream, table, bounds = tracker.stream, tracker.table, await tracker.bounds()
        if tracker.declared.policy_name == MAIN and await self._mark_if_internal(tracker, bounds):
            return AttemptResult.DONE
        if stream.schema.framing is Framing.NONE:
            # These bounds may hold records of a definition that came after this one.
            await self.catalog.refresh()
            if tracker.is_outdated:
                return AttemptResult.MORE
        policy = await _checked_policy(stream, table)
        await tracker.fix_origin(policy, bounds)  # Before the sink is asked, which may be down.
        if policy.paused:
            # A paused table deletes nothing, and an edit's grace period begins when it goes on.
            tracker.set_state(State.PAUSED)
            retention = tracker.progress.retention or TableRetention()
            await tracker.save(retention=retention, deferred=None)
            return AttemptResult.DONE
        saved, ends = tracker.progress, {partition: log.end for partition, log in bounds.items()}
        tracker.update(
            interval_ms=policy.interval_ms or round(self.interval * 1000),
            full_records=min(saved.full_records, policy.batch_size),
        )
        has_work = edited or upkeep_due or saved.pending or saved.rewrite or tracker.redrive_due
        unchanged = tracker.progress == saved and not has_work
        if unchanged and tracker.is_resting(ends):
            self.rests[settings_of(tracker.declared)] = tracker.rest
            return AttemptResult.DONE
        policy = policy.with_retention(tracker.retention_in_force(self.catalog.current.settings))
        # Bytes have no operation, so change events are never taken for them.
        is_cdc = policy.mode == WriteMode.CDC
        default_type = SchemaType.JSON if is_cdc else table.policy.default_schema_type
        decoders = Decoders(self.registry, stream, policy.debezium, default_type)
        async with self.sinks.using(table.catalog, table.policy.connection_overrides) as sink:
            goal = {p: shipped.ends.get(log_id, 0) for p, log_id in enumerate(stream.log_ids)}
            parts = self.cluster_id, self.catalog, tracker, policy, sink
            if table.policy.zero_copy:
                # Like the sinks, it brings its libraries only once a table needs them.
                from lakestream.tables.delivery.zero_copy.loop import ZeroCopyLoop

                loop: CommitLoop | ZeroCopyLoop = ZeroCopyLoop(*parts, self.rewriter)
            else:
                loop = CommitLoop(
                    StreamTables(*parts), self.logs, self.scanner, decoders, self._shared
                )
            more = await loop.run(bounds, goal, read_ms, self._budget)
            if tracker.redrive_due and not more:
                try:
                    more = await loop.redrive(self._budget)
                except (TableUnusable, InvalidSchema, ForeignSubject) as error:
                    # Old records do not stop a table that can take the new ones.
                    rounds.end(tracker, self.sinks.redactor.describe(error))
            progress, message = tracker.progress, loop.activity
            try:
                await loop.upkeep(upkeep_due)
            except CommitConflict:
                pass
            except Exception as error:
                # The rows are in; the next commit brings another try.
                message = f"the table's upkeep failed: {self.sinks.redactor.describe(error)}"
                metrics.FAILURES.labels(table.catalog.name, "upkeep").inc()
                logger.warning("%s: %s", table.full_name, message)
        started = progress.generation or progress.dead_letters or progress.skipped
        tracker.set_state(State.RUNNING if started or progress.filtered else State.PENDING, message)
        await tracker.save()
        rest, ahead = tracker.rest, any(at > ends[p] for p, at in tracker.position.items())
        if (ahead or table.policy.zero_copy) and rest.until_ms < read_ms:
            # It starts beyond a log's end or waits for files, and each tick would bring an attempt.
            pause_ms = min(progress.interval_ms, round(self.interval * 1000))
            rest = Rest(read_ms, read_ms + pause_ms, policy.batch_size)
        self.rests[settings_of(tracker.declared)] = rest
        return AttemptResult.MORE if more else AttemptResult.DONE

    async def _mark_if_internal(
        self, tracker: ProgressTracker, bounds: Mapping[int, Bounds]
    ) -> bool:
        """Marks a topic that no baseline policy should give a table. An existing table goes on."""
        stream, program = tracker.stream, ""
        baseline = self.catalog.current.baseline(stream.namespace)
        if not tracker.progress.version and not asked_for(baseline, stream):
            program = await internal_topics.program_of(self.reader, stream, bounds)
        if program != stream.internal_to:
            await self.catalog.edit(lambda d: d.update_stream(stream, internal_to=program))
        if program:
            logger.info("topic %s is internal to %s, and gets no table", stream.topic, program)
        return bool(program)

    async def _failed(
        self, tracker: ProgressTracker, error: Exception, failures: int
    ) -> AttemptResult:
        table, before, redactor = tracker.table, tracker.progress, self.sinks.redactor
        state, kind, message = State.DEGRADED, "unavailable", redactor.describe(error)
        if isinstance(error, TableUnusable | InvalidSchema | ForeignSubject):
            state, kind = State.SUSPENDED, "suspended"
        elif isinstance(error, CommitConflict):
            kind = "conflict"
        metrics.FAILURES.labels(table.catalog.name, kind).inc()
        retries, _ = retries_of(table.policy)
        if state == State.DEGRADED and failures < retries:
            logger.info("%s: trying again after: %s", table.full_name, message)
            return AttemptResult.RETRY
        tracker.set_state(state, message, isinstance(error, StoppedAtRecord))
        await tracker.save()
        if (state, message) != (before.state, before.message):
            logger.warning("%s is %s: %s", table.full_name, state, message)
            if not isinstance(error, SinkError | LakestreamError):
                logger.debug("%s", redactor.redact("".join(traceback.format_exception(error))))
        return AttemptResult.STOPPED


async def _checked_policy(stream: Stream, table: Resolution) -> EffectivePolicy:
    """Raises `TableUnusable` for a policy that the sink cannot follow or the catalog forbids."""
    catalog = table.catalog
    capabilities = await capabilities_of(catalog.type)
    refusals = zero_copy.refused_in_policy(catalog, table.policy, stream.policy)
    refusals += zero_copy.refused_in_topic(table.policy, stream.config)
    if refusals := refusals or refused_in_policy(
        catalog.type, table.policy, stream.policy, capabilities
    ):
        raise TableUnusable("; ".join(map(str, refusals)))
    if not may_write(catalog, stream.namespace, table.table.namespace):
        raise TableUnusable(
            f"the access of TableCatalog {catalog.name} does not let namespace {stream.namespace} "
            f"write to the table namespace {table.table.namespace}"
        )
    policy = effective_policy(table.policy, capabilities)
    if table.policy.zero_copy:
        policy = replace(policy, batch_size=INT64_MAX)  # It has no blocks that could be full.
    if policy.dlq_topic and policy.dlq_topic == stream.topic:
        raise TableUnusable("framework.errorHandling.dlqTopic: it is the stream's own topic")
    return policy
