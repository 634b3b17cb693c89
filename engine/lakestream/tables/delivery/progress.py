"""A worker's copy of a stream's progress. Every save checks the worker's lease."""

import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from lakestream.api.catalog import Catalog
from lakestream.api.logs import Bounds
from lakestream.api.policy import StartPosition, TableRetention, retention_of
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationState as State
from lakestream.api.streams import Stream
from lakestream.metadata.cluster.leases import Lease
from lakestream.storage.engine import Engine
from lakestream.tables import sql as materializations
from lakestream.tables.delivery import metrics
from lakestream.tables.sink import Offsets
from lakestream.tables.sql import DeferredRetention, Progress, digest
from lakestream.tables.toolkit.files import HOUR_MS
from lakestream.tables.toolkit.settings import EffectivePolicy

_CENTURY_MS = 100 * 365 * 24 * HOUR_MS
_EVERYTHING = {0: 0}  # As a hold: a partition that it does not name is held from its start too.


def settings_of(stream: Stream, table: Resolution) -> str:
    """A digest of everything declared that bears on a stream's table."""
    return digest(stream.schema, stream.log_ids, stream.policy, table)


def _token_level(catalog: Catalog, stream: Stream) -> int:
    if stream.policy and stream.policy.rebuild_token is not None:
        return 2
    namespace = catalog.namespaces.get(stream.namespace)
    return int(namespace is not None and namespace.materialization is not None)


def _continued(known: Progress | None, table: Resolution, level: int) -> Progress:
    """What still holds of the progress that was saved, under the policy as it is now."""
    target = digest(table.catalog.name, table.policy.connection_overrides or {}, table.table)
    token = table.policy.rebuild_token or ""
    fresh = Progress(table.full_name, target, token, level, version=known.version if known else 0)
    if known is None:
        return fresh
    if known.superseded and token != known.rebuild_token and known.target == target:
        # The token that asked for a rebuild is gone before the table was emptied.
        known = replace(known.superseded, version=known.version)
    if not token and not known.generation:
        known = replace(known, rebuild_token="")  # No table has taken it.
    new_token = token not in ("", known.rebuild_token)
    if known.target != target:
        # Under the same name it may be the same table, which may hold part of the pending block.
        same_name = known.table.endswith(f".{table.table.namespace}.{table.table.name}")
        if not same_name or new_token:
            return replace(fresh, hold=_EVERYTHING)
        hold = known.offsets or known.hold or known.origin
        return replace(fresh, pending=known.pending, hold=hold)
    if not new_token:
        return replace(known, token_level=level)
    if level < known.token_level and known.generation:
        # Nobody set this token: it shows because the one that hid it was removed.
        return replace(known, rebuild_token=token, token_level=level, inheriting=True)
    return replace(fresh, superseded=known, retention=known.retention)


def _gentler(former: TableRetention, wanted: TableRetention) -> TableRetention:
    """The retention that deletes only what both would."""

    def longer(one: int | None, other: int | None) -> int | None:
        return None if one is None or other is None else max(one, other)

    ages = former.snapshot_retention_ms, wanted.snapshot_retention_ms
    return TableRetention(
        # Left unset, this one is not unlimited but the sink's default.
        _CENTURY_MS if ages.count(None) == 1 else longer(*ages),
        longer(former.max_snapshots, wanted.max_snapshots),
        longer(former.row_retention_ms, wanted.row_retention_ms),
    )


class ProgressTracker:
    def __init__(
        self,
        engine: Engine,
        lease: Lease,
        stream: Stream,
        table: Resolution,
        known: Progress | None,
        now_ms: int,
    ) -> None:
        self._engine = engine
        self._lease = lease
        self._stream = stream
        self._table = table
        self._skew = now_ms - time.monotonic() * 1000
        self._ends: dict[int, int] = {}
        self.progress = _continued(known, table, _token_level(engine.catalog.current, stream))

    @classmethod
    async def open(
        cls, engine: Engine, lease: Lease, stream: Stream, table: Resolution
    ) -> "ProgressTracker":
        known, settings, now_ms = await engine.metadata.read(materializations.load, stream.id)
        if known and known.retention is None and settings == settings_of(stream, table):
            # Nothing was edited since the table was last written.
            known = replace(
                known, retention=retention_of(table.policy) if known.generation else None
            )
        return cls(engine, lease, stream, table, known, now_ms)

    @property
    def now_ms(self) -> int:
        """By the database's clock."""
        return round(time.monotonic() * 1000 + self._skew)

    def note(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)

    async def bounds(self) -> dict[int, Bounds]:
        """By partition, all from one moment."""
        found = await self._engine.reader.bounds(self._stream.log_ids)
        bounds = {p: found[log_id] for p, log_id in enumerate(self._stream.log_ids)}
        self._ends = {partition: known.end for partition, known in bounds.items()}
        return bounds

    async def fix_origin(self, wanted: EffectivePolicy, bounds: Mapping[int, Bounds]) -> None:
        """Settles the start position once, and has retention wait there, before a sink is asked."""
        rule = f"{wanted.start} {wanted.start_at}"
        self.note(declared_rule=rule)
        known = self.progress
        if known.start_rule == rule or known.offsets or (known.start_rule and known.pending):
            return
        origin = {p: await self._origin(wanted, p, found) for p, found in bounds.items()}
        await self.save(start_rule=rule, origin=origin)

    def retention_in_force(self) -> TableRetention:
        """The table's retention. A resource's edit that deletes more waits for the grace period."""
        known, wanted = self.progress, retention_of(self._table.policy)
        settings = self._engine.catalog.current.settings
        # If none is recorded, the table may be there all the same, and have been kept any way.
        former, version = known.retention or TableRetention(), self._stream.version
        gentler, deferred = _gentler(former, wanted), known.deferred
        if deferred is None or (deferred.wanted, deferred.stream_version) != (wanted, version):
            deferred = DeferredRetention(wanted, self.now_ms + settings.grace_period_ms, version)
        by_resources = self._table.catalog.name in settings.declared_catalogs
        if gentler == wanted or not by_resources or deferred.until_ms <= self.now_ms:
            self.note(retention=wanted, deferred=None)
            return wanted
        self.note(retention=former, deferred=deferred)
        return gentler

    def settle(self, **changes: Any) -> None:
        """Counts the pending block, which has reached the table."""
        progress, block = self.progress, self.progress.pending
        assert block is not None
        self.note(
            pending=None,
            dead_letters=progress.dead_letters + block.dead_letters,
            skipped=progress.skipped + block.skipped,
            missed=progress.missed + block.missed,
            gap=block.gap or progress.gap,
            record_keys=block.record_keys,
            **changes,
        )
        for outcome, count in (
            ("dead_letter", block.dead_letters),
            ("skipped", block.skipped),
            ("missed", block.missed),
        ):
            metrics.RECORDS.labels(self._table.catalog.name, outcome).inc(count)

    @property
    def position(self) -> Offsets:
        """Where the next block starts. A partition that was added since is read from its start."""
        known = self.progress.offsets or self.progress.origin
        return {p: known.get(p, 0) for p in range(len(self._stream.log_ids))}

    async def save(self, **changes: Any) -> None:
        self.note(**changes)
        log_ids, position, old = self._stream.log_ids, self.position, self.progress.superseded
        for hold in filter(None, (self.progress.hold, (old.offsets or old.origin) if old else {})):
            position = {p: min(offset, hold.get(p, 0)) for p, offset in position.items()}
        await self._engine.metadata.write(
            materializations.save,
            self._lease,
            self._stream.id,
            self.progress,
            settings_of(self._stream, self._table),
            self._due(),
            {log_ids[p]: min(position[p], end) for p, end in self._ends.items()},
            watermark=False,
        )

    async def _origin(self, wanted: EffectivePolicy, partition: int, bounds: Bounds) -> int:
        if wanted.start == StartPosition.LATEST:
            return bounds.end
        if wanted.start == StartPosition.TIMESTAMP:
            log_id = self._stream.log_ids[partition]
            found = await self._engine.reader.offset_at_time(log_id, wanted.start_at)
            return bounds.end if found is None else found[0]
        return max(wanted.start_at, bounds.start)

    def _due(self) -> int:
        """A table at rest gets its upkeep ever more rarely, unless its rows expire."""
        progress = self.progress
        if progress.state in (State.DEGRADED, State.SUSPENDED) or progress.pending:
            return 0
        if progress.deferred:
            return min(progress.deferred.until_ms, self.now_ms + HOUR_MS)
        if retention_of(self._table.policy).row_retention_ms:
            return self.now_ms + HOUR_MS
        idle = self.now_ms - (progress.last_commit_ms or 0)
        return self.now_ms + min(max(idle, HOUR_MS), 24 * HOUR_MS)
