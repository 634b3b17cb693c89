"""Writes fetched batches as compacted objects, and publishes them at the ends of their logs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lakestream.api.errors import LeaseLost
from lakestream.mirror import files, metrics
from lakestream.mirror.partition import Partition
from lakestream.mirror.schemas import SchemaCopier
from lakestream.mirror.services import Services
from lakestream.mirror.shares import Share
from lakestream.mirror.sql import logs
from lakestream.mirror.sql.logs import Copy
from lakestream.runtime.tasks import map_bounded, run_cpu
from lakestream.storage.compaction.wal_to_parquet import compacted_key

_FILES_AT_ONCE = 16


@dataclass
class Publisher:
    """Publishes the partitions of one mirror, several in a transaction."""

    services: Services
    mirror: str
    share: Share
    schemas: SchemaCopier

    async def publish(self, partitions: Sequence[Partition]) -> list[Partition]:
        """Returns the partitions that must be loaded again. If it raises, that is all of them."""
        held = {self.share.lease_of(partition.log_id) for partition in partitions}
        if None in held:
            raise LeaseLost("another replica has taken some partitions over")
        prepared = await map_bounded(partitions, self._prepare, _FILES_AT_ONCE)
        copies, leases = [copy for copy, _ in prepared], [lease for lease in held if lease]
        moves = any(copy.end > copy.start for copy in copies)
        done = await self.services.metadata.write(logs.publish, leases, copies, watermark=moves)
        for partition, copy in zip(partitions, copies, strict=True):
            if partition.log_id not in done:
                continue
            if copy.end > copy.start and partition.state.problem == partition.saved.problem:
                partition.state = partition.state._replace(problem=copy.state.problem)
            partition.published, partition.saved = copy.end, copy.state
            if copy.entry:
                partition.append_time = copy.entry.append_time
                metrics.RECORDS.labels(self.mirror).inc(copy.entry.records)
                metrics.BYTES.labels(self.mirror).inc(copy.entry.size)
        outcomes = zip(partitions, prepared, strict=True)
        return [p for p, (_, is_whole) in outcomes if not (is_whole and p.log_id in done)]

    async def _prepare(self, partition: Partition) -> tuple[Copy, bool]:
        """Uploads what the partition has fetched, and says whether that was all of it."""
        start, end, saved = partition.published, partition.position, partition.saved
        state = partition.state._replace(
            last_offset=saved.last_offset, last_timestamp=saved.last_timestamp
        )
        if end > start and state.problem == saved.problem:
            state = state._replace(problem="")
        parts, size, existed_at = partition.parts, partition.size, partition.existed_at
        partition.parts, partition.size = [], 0
        partition.since, partition.urgent = math.inf, False
        if not parts:
            return Copy(start, end, None, state), True
        services, now = self.services, self.services.clock.now_ms()
        key = compacted_key(partition.log_id, now)
        # Such a source may keep a record with an old timestamp for long, and does not say how long.
        is_new = partition.stream.origin and partition.stream.origin.ages_by_append
        append_time = max(partition.append_time, now if is_new else 0)
        job = files.Job(
            *(partition.log_id, key, start, end, parts, append_time, now),
            *(services.options.row_group_bytes, self.schemas.is_on),
        )
        try:
            built = await run_cpu(files.build, job)
            parts.clear()
            if problem := await self.schemas.require(partition.topic, built.schema_ids, existed_at):
                return Copy(start, start, None, saved._replace(problem=problem)), False
            if built.entry:
                await services.objects.put(key, built.data)
        finally:
            services.buffered.refund(size)
        if built.problem:
            began = saved.complete_at or state.complete_at
            state = state._replace(
                problem=built.problem, stopped=False, leader_epoch=-1, complete_at=began
            )
        if built.last:
            state = state._replace(last_offset=built.last[0], last_timestamp=built.last[1])
        return Copy(start, built.end, built.entry, state), not built.problem
