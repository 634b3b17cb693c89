"""Fetches the partitions that one broker of the source leads."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lakestream.api.errors import InvalidBatch
from lakestream.api.topics import topic_id_bytes
from lakestream.api.units import MIB
from lakestream.kafka.wire.codec import Message
from lakestream.kafka.wire.errors import Code
from lakestream.mirror import batches
from lakestream.mirror.partition import Partition
from lakestream.mirror.source.cluster import EARLIEST, LATEST, SourceCluster, by_topic
from lakestream.mirror.source.connection import Connection
from lakestream.mirror.source.errors import MOVING, SourceError, topic_problem
from lakestream.runtime.budget import Budget
from lakestream.storage.cluster.clock import DatabaseClock

# A backlog is fetched a few partitions at a time, so that each brings enough for a file.
_PARTITION_BYTES = 10 * MIB
_WAIT_MS = 500
_READ_COMMITTED = 1
_LAST_WITH_NAMES = 12  # Of Fetch.


@dataclass
class Fetcher:
    """Reads committed records into the partitions, and charges them to `buffered`."""

    source: SourceCluster
    clock: DatabaseClock
    buffered: Budget
    is_current: Callable[[Partition], bool]
    moved: asyncio.Event  # Set when a partition's leader should be looked up again.

    async def fetch(self, broker: Connection, partitions: list[Partition], max_bytes: int) -> None:
        try:
            await self._check_epochs(broker, [p for p in partitions if not p.verified])
            if ready := [p for p in partitions if p.is_fetchable]:
                await self._fetch(broker, sorted(ready, key=lambda p: p.served_at), max_bytes)
        except SourceError as error:
            self.moved.set()
            for partition in partitions:
                partition.pause(str(error))

    async def _check_epochs(self, broker: Connection, partitions: list[Partition]) -> None:
        """Asks where each last batch's epoch ends, which an unclean election may have moved."""
        asked = {
            (p.topic, p.index): p for p in partitions if 0 <= p.state.leader_epoch < p.leader.epoch
        }
        if not asked or await broker.version("OffsetForLeaderEpoch") is None:
            return

        def entry(p: Partition) -> dict[str, int]:
            epochs = {"current_leader_epoch": p.leader.epoch, "leader_epoch": p.state.leader_epoch}
            return {"partition": p.index, **epochs}

        topics = by_topic("topic", ((p.topic, entry(p)) for p in asked.values()))
        answer = await broker.call("OffsetForLeaderEpoch", replica_id=-1, topics=topics)
        for topic in answer.topics:
            for part in topic.partitions:
                partition = asked[topic.topic, part.partition]
                if part.error_code:
                    self._refused(partition, part.error_code)
                elif 0 <= part.end_offset < partition.position:
                    partition.stop(f"its records from offset {part.end_offset} on were replaced")

    async def _fetch(self, broker: Connection, partitions: list[Partition], max_bytes: int) -> None:
        # By id, a fetch can never get the records of a later topic of the same name.
        version = await broker.version("Fetch") or 0
        by_id = version > _LAST_WITH_NAMES and all(_topic_id(p) for p in partitions)
        field = "topic_id" if by_id else "topic"
        asked = {(_topic_id(p) if by_id else p.topic, p.index): p for p in partitions}
        offsets = {p: p.fetch_offset for p in partitions}

        def entry(p: Partition) -> dict[str, int]:
            place = {"partition": p.index, "fetch_offset": offsets[p]}
            limits = {
                "current_leader_epoch": p.leader.epoch,
                "partition_max_bytes": _PARTITION_BYTES,
            }
            return place | limits

        asked_at = self.clock.now_ms()
        answer = await broker.call(
            "Fetch",
            version if by_id else _LAST_WITH_NAMES,
            max_wait_ms=_WAIT_MS,
            min_bytes=MIB if all(p.verified for p in partitions) else 1,
            max_bytes=max_bytes,
            isolation_level=_READ_COMMITTED,
            topics=by_topic(field, ((key, entry(p)) for (key, _), p in asked.items())),
        )
        if answer.error_code:
            raise SourceError(topic_problem(answer.error_code, "Read"))
        out_of_range = []
        for topic in answer.responses:
            for part in topic.partitions:
                partition = asked[getattr(topic, field), part.partition_index]
                is_as_asked = (
                    partition.is_fetchable and partition.fetch_offset == offsets[partition]
                )
                if not (self.is_current(partition) and is_as_asked):
                    continue
                if part.error_code == Code.OFFSET_OUT_OF_RANGE:
                    out_of_range.append(partition)
                elif part.error_code:
                    self._refused(partition, part.error_code)
                else:
                    self._take(partition, part, asked_at)
        if out_of_range:
            await self._find_bounds(out_of_range)

    def _take(self, partition: Partition, part: Message, asked_at: int) -> None:
        records = part.records or memoryview(b"")
        aborted = [
            (each.first_offset, each.producer_id) for each in part.aborted_transactions or ()
        ]
        try:
            if not partition.verified:
                partition.verify(records, part.high_watermark)
            if not partition.verified:
                return
            sifted = batches.sift(records, partition.position, aborted)
        except InvalidBatch as error:
            partition.pause(f"the batch at offset {partition.position} cannot be stored: {error}")
            return
        partition.take(sifted, part.last_stable_offset, asked_at, self.clock.now_ms())
        self.buffered.charge(len(sifted.data))

    def _refused(self, partition: Partition, code: int) -> None:
        self.moved.set()
        partition.pause("" if code in MOVING else topic_problem(code, "Read"))

    async def _find_bounds(self, partitions: Sequence[Partition]) -> None:
        leaders = {(p.topic, p.index): p.leader for p in partitions}
        starts = await self.source.offsets(leaders, EARLIEST)
        ends = await self.source.offsets(leaders, LATEST)
        for partition in filter(self.is_current, partitions):
            start, end = (each[partition.topic, partition.index] for each in (starts, ends))
            if isinstance(start, int) and isinstance(end, int):
                partition.out_of_range(start, end)
            else:
                partition.pause(start if isinstance(start, str) else str(end))


def _topic_id(partition: Partition) -> bytes:
    assert partition.stream.origin
    return topic_id_bytes(partition.stream.origin.topic_id)
