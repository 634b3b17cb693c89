"""Tracks how far a stream's table has come, and saves that in the metadata store."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from lakestream.api.logs import Bounds
from lakestream.api.policy import StartPosition, TableRetention, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import ClusterSettings, Stream
from lakestream.api.tables import DeclaredTable, table_at
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import index
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.cluster.clock import DatabaseClock
from lakestream.storage.read.reader import LogReader
from lakestream.tables import misfits, sql
from lakestream.tables.delivery import metrics, rebuild
from lakestream.tables.sink import Offsets
from lakestream.tables.state import DeferredRetention, Progress, digest
from lakestream.tables.toolkit.claim import Claim
from lakestream.tables.toolkit.files import HOUR_MS
from lakestream.tables.toolkit.program import Program
from lakestream.tables.toolkit.settings import EffectivePolicy

_CENTURY_MS = 100 * 365 * 24 * HOUR_MS
_CLOCK_SLACK_MS = 1000


def settings_of(declared: DeclaredTable) -> str:
    """Returns a digest of everything declared that bears on a stream's table."""
    stream, table = declared.stream, declared.resolution
    asked = [stream.redrives] if stream.redrives else []  # Left out, it keeps the release's digest.
    return digest(stream.schema, stream.log_ids, stream.policy, table, *asked)


class Rest(NamedTuple):
    """The time in which a table commits only full blocks."""

    since_ms: int
    until_ms: int
    full_records: int

    def holds_back(self, backlog: int, now_ms: int) -> bool:
        # A start in the future is from before the clock was set back.
        within = self.since_ms - _CLOCK_SLACK_MS <= now_ms < self.until_ms
        return within and backlog < self.full_records


@dataclass
class ProgressTracker:
    """One delivery attempt's copy of a stream's progress. Every save checks the attempt's lease."""

    metadata: MetadataStore
    reader: LogReader
    clock: DatabaseClock
    lease: Lease
    catalog: CatalogCache
    declared: DeclaredTable
    progress: Progress
    _ends: dict[int, int] = field(default_factory=dict)
    _materialized: dict[int, int] = field(default_factory=dict)  # As stored, by log id.

    @property
    def stream(self) -> Stream:
        """The stream as this table sees it."""
        return self.declared.stream

    @property
    def table(self) -> Resolution:
        return self.declared.resolution

    @property
    def is_outdated(self) -> bool:
        """Whether the stream or its policies were edited since the attempt began."""
        return table_at(self.catalog.current, self.declared.key) != self.declared

    @property
    def position(self) -> Offsets:
        """Where the next block starts. A partition that was added since is read from its start."""
        known = self.progress.position
        return {p: known.get(p, 0) for p in range(len(self.stream.log_ids))}

    @property
    def rest(self) -> Rest:
        progress, since_ms = self.progress, self.progress.caught_up_ms
        if not (since_ms and progress.may_rest and progress.interval_ms):
            return Rest(0, 0, 0)
        until_ms = since_ms + progress.interval_ms
        if self.stream.additional:
            # All tables of a stream wake on the same beats, so that they can share their blocks.
            until_ms -= (since_ms - zlib.crc32(self.stream.id.encode())) % progress.interval_ms
        return Rest(since_ms, until_ms, progress.full_records)

    @property
    def redrive_due(self) -> bool:
        status = self.progress.redrive.status
        return status.request != self.stream.redrives or not status.done

    def backlog(self, goal: Offsets) -> int:
        """The number of offsets that the table lacks below `goal`."""
        return sum(max(goal[p] - offset, 0) for p, offset in self.position.items())

    def is_resting(self, goal: Offsets) -> bool:
        """Whether what the table lacks below `goal` is to wait for the end of its interval."""
        return self.rest.holds_back(self.backlog(goal), self.clock.now_ms())

    def update(self, **changes: Any) -> None:
        """Changes fields of the progress, in memory only."""
        self.progress = replace(self.progress, **changes)

    def set_state(self, state: State, message: str = "", stopped_at_record: bool = False) -> None:
        self.update(state=state, message=message, stopped_at_record=stopped_at_record)

    def begin_at(self, offsets: Offsets) -> None:
        """Notes where the next records are, for each partition of which the table has nothing.

        A mirrored log may begin far above 0, and a rebuild must not take that for lost rows.
        """
        first, position = self.progress.first, self.position
        later = {p: at for p, at in offsets.items() if first.get(p, 0) == position[p] < at}
        self.update(first=first | later)

    def note_transform(
        self, transform: Program, start: dict[int, int], seen: Sequence[str]
    ) -> None:
        """Notes the transform of the block from `start`, and which of its fields that block had."""
        if transform.digest != self.progress.transform:
            # A baseline is for many streams, and names fields that only some of them have.
            expected = (
                transform.expected if self.stream.policy and self.stream.policy.transform else ()
            )
            unseen = tuple(sorted(map(".".join, expected)))
            self.update(transform=transform.digest, transform_offsets=start, unseen=unseen)
        self.update(unseen=tuple(name for name in self.progress.unseen if name not in seen))

    def mark_committed(self, **changes: Any) -> None:
        """Adds the pending block, which has reached the table, to the totals."""
        progress, block = self.progress, self.progress.pending
        assert block is not None
        self.update(
            pending=None,
            dead_letters=progress.dead_letters + block.dead_letters,
            skipped=progress.skipped + block.skipped,
            filtered=progress.filtered + block.filtered,
            missed=progress.missed + block.missed,
            rescued=progress.rescued + block.rescued,
            recent=misfits.with_block(progress.recent, block.tally, self.clock.now_ms()),
            gap=block.gap or progress.gap,
            record_keys=block.record_keys,
            caught_up_ms=block.caught_up_ms or progress.caught_up_ms,
            **changes,
        )
        catalog = self.table.catalog.name
        metrics.RECORDS.labels(catalog, "dead_letter").inc(block.dead_letters)
        metrics.RECORDS.labels(catalog, "skipped").inc(block.skipped)
        metrics.RECORDS.labels(catalog, "filtered").inc(block.filtered)
        metrics.RECORDS.labels(catalog, "missed").inc(block.missed)
        metrics.RESCUED.labels(catalog).inc(block.rescued)

    async def save(self, **changes: Any) -> None:
        """Stores the progress, and with it the offsets that the log's retention must not pass."""
        self.update(recent=misfits.current(self.progress.recent, self.clock.now_ms()), **changes)
        log_ids, needed_from = self.stream.log_ids, self.progress.needed_from
        offsets = {log_ids[p]: min(needed_from(p), end) for p, end in self._ends.items()}
        # Only the logs that move are locked, since appends wait for those locks.
        moved = dict(offsets.items() - self._materialized.items())
        self._materialized = {}  # A write that fails may have been committed.
        await self.metadata.write(
            sql.save,
            self.lease,
            self.catalog.current,
            self.declared.key,
            self.progress,
            settings_of(self.declared),
            self._next_due_ms(),
            moved,
            watermark=False,
        )
        self._materialized = offsets

    async def save_for_good(self, **changes: Any) -> None:
        """A `save` that also outlives the database. It is for what the table cannot tell later."""
        await self.save(**changes)
        await self.metadata.shipped()

    async def bounds(self) -> dict[int, Bounds]:
        """Reads every partition's bounds, all at one moment. Each ends at its stable offset."""
        found = await self.reader.bounds(self.stream.log_ids)
        bounds = {p: found[log_id].committed for p, log_id in enumerate(self.stream.log_ids)}
        self._ends = {partition: log.end for partition, log in bounds.items()}
        self._materialized = {log_id: log.materialized for log_id, log in found.items()}
        return bounds

    async def log_facts(self, claim: Claim) -> rebuild.LogFacts:
        """Reads what the log could give back to a rebuild of the table that bears `claim`."""
        # Retention has waited since the origin was saved, so these bounds will last.
        log_ids = self.stream.log_ids
        found = await self.reader.bounds(log_ids)
        bounds = {partition: found[log_id] for partition, log_id in enumerate(log_ids)}
        removed = {
            partition: await self.metadata.scan(index.removed_from, log_ids[partition], offset)
            for partition, offset in rebuild.offsets_to_count(self.progress, claim, bounds).items()
        }
        return rebuild.LogFacts(bounds, removed)

    async def fix_origin(self, policy: EffectivePolicy, bounds: Mapping[int, Bounds]) -> None:
        """Turns the start position into offsets, once, and has retention wait there."""
        rule = f"{policy.start} {policy.start_at}"
        self.update(declared_rule=rule)
        known = self.progress
        if known.start_rule == rule or known.offsets or (known.start_rule and known.pending):
            return
        origin = {p: await self._origin(policy, p, log) for p, log in bounds.items()}
        await self.save(start_rule=rule, origin=origin)

    def retention_in_force(self, settings: ClusterSettings) -> TableRetention:
        """Returns the retention to apply now. A resource's edit that deletes more is deferred."""
        known, now_ms = self.progress, self.clock.now_ms()
        declared = retention_of(self.table.policy)
        # If none is recorded, the table may exist all the same, with any retention.
        former, version = known.retention or TableRetention(), self.stream.version
        gentler, deferred = _gentler(former, declared), known.deferred
        if deferred is None or (deferred.wanted, deferred.stream_version) != (declared, version):
            deferred = DeferredRetention(declared, now_ms + settings.grace_period_ms, version)
        by_resources = self.table.catalog.name in settings.declared_catalogs
        if gentler == declared or not by_resources or deferred.until_ms <= now_ms:
            self.update(retention=declared, deferred=None)
            return declared
        self.update(retention=former, deferred=deferred)
        return gentler

    async def _origin(self, policy: EffectivePolicy, partition: int, bounds: Bounds) -> int:
        if policy.start == StartPosition.LATEST:
            return bounds.end
        if policy.start == StartPosition.TIMESTAMP:
            log_id = self.stream.log_ids[partition]
            found = await self.reader.offset_at_time(log_id, policy.start_at)
            return bounds.end if found is None else found[0]
        return max(policy.start_at, bounds.start)

    def _next_due_ms(self) -> int:
        """A table at rest gets its upkeep ever more rarely, unless its rows expire."""
        progress, now_ms = self.progress, self.clock.now_ms()
        if not progress.may_rest or progress.pending or progress.rewrite or self.redrive_due:
            return 0
        if progress.deferred:
            return min(progress.deferred.until_ms, now_ms + HOUR_MS)
        if retention_of(self.table.policy).row_retention_ms:
            return now_ms + HOUR_MS
        idle = now_ms - (progress.last_commit_ms or 0)
        return now_ms + min(max(idle, HOUR_MS), 24 * HOUR_MS)


def _gentler(former: TableRetention, declared: TableRetention) -> TableRetention:
    """The retention that deletes only what both would."""

    def longer(one: int | None, other: int | None) -> int | None:
        return None if one is None or other is None else max(one, other)

    ages = former.snapshot_retention_ms, declared.snapshot_retention_ms
    return TableRetention(
        # Left unset, this one is not unlimited but the sink's default.
        _CENTURY_MS if ages.count(None) == 1 else longer(*ages),
        longer(former.max_snapshots, declared.max_snapshots),
        longer(former.row_retention_ms, declared.row_retention_ms),
    )
