"""Reads a block: the records of all of a stream's partitions that go into one commit.

Its records stand in the order in which they take effect, so any prefix of a block is a block. A
record's position, throughout this package, is its index in the block.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakestream.api.units import KIB, MIB
from lakestream.runtime.tasks import map_bounded
from lakestream.tables.sink import Offsets

# (log id, start, end, max bytes) -> the records, and the offset to go on from
Read = Callable[[int, int, int, int], Awaitable[tuple[pa.Table, int]]]

_COLUMNS = ["offset", "timestamp", "key", "value", "headers"]
_LEAST_SHARE = 256 * KIB
_READS_AT_ONCE = 4


@dataclass(frozen=True)
class Block:
    """Records, and the offsets of each partition between which they lie."""

    records: pa.Table  # The columns partition, offset, timestamp, key, value and headers.
    start: Offsets
    end: Offsets

    def __len__(self) -> int:
        return len(self.records)

    def head(self, count: int) -> "Block":
        """Returns the block of the first `count` records."""
        if count >= len(self):
            return self
        rest = self.records.slice(count)
        return Block(self.records.slice(0, count), self.start, {**self.end, **first_offsets(rest)})

    def locate(self, position: int) -> str:
        """Names a record's partition and offset, for a message."""
        partition, offset = (self.records[name][position] for name in ("partition", "offset"))
        return f"partition {partition}, offset {offset}"


def first_offsets(records: pa.Table) -> dict[int, int]:
    partitions, first = np.unique(records["partition"].to_numpy(), return_index=True)
    offsets = records["offset"].to_numpy()[first]
    return dict(zip(partitions.tolist(), offsets.tolist(), strict=True))


async def read_block(
    read: Read,
    log_ids: Sequence[int],
    start: Offsets,
    goal: Offsets,
    *,
    max_bytes: int | None,
    max_records: int | None,
    merged: bool,
) -> Block:
    """Reads from `start` towards `goal`, which lies beyond it in some partition.

    Without limits the block ends exactly at `goal`. A `merged` block is in the order of a merge
    of the logs: by offset within a partition, then by timestamp, then by partition number.
    """
    backlog = {p: goal[p] - start[p] for p in sorted(goal) if goal[p] > start[p]}
    shares = _shares(backlog, max_bytes, everyone=merged)

    async def read_one(partition: int) -> tuple[pa.Table, int]:
        offset, stop = start[partition], goal[partition]
        if max_records is not None:
            stop = min(stop, offset + max_records)
        return await _read_log(read, log_ids[partition], offset, stop, shares[partition])

    results = await map_bounded(shares, read_one, _READS_AT_ONCE)
    parts, end = {}, dict(start)
    for partition, (records, following) in zip(shares, results, strict=True):
        end[partition] = following
        numbers = pa.array(np.full(len(records), partition, np.int32))
        parts[partition] = records.add_column(0, "partition", numbers)
    block = Block(pa.concat_tables(parts.values()), start, end)
    if merged and len(parts) > 1:
        unfinished = [partition for partition in parts if end[partition] < goal[partition]]
        block = await asyncio.to_thread(_merge, block, parts, unfinished)
    return block if max_records is None else block.head(max_records)


def _shares(
    backlog: Mapping[int, int], max_bytes: int | None, everyone: bool
) -> dict[int, int | None]:
    """The bytes to read of each log. A merge reads every log; else the furthest behind go first."""
    if max_bytes is None:
        return dict.fromkeys(backlog)
    chosen = sorted(backlog, key=lambda partition: -backlog[partition])
    if not everyone:
        # A log with little to read takes far less than its share.
        most, least = max(max_bytes // _LEAST_SHARE, 1), max_bytes // KIB
        if sum(backlog[partition] for partition in chosen[most:]) > least:
            chosen = chosen[:most]
    total = sum(backlog[partition] for partition in chosen)
    # A quarter goes in equal parts, so that a quiet log does not hold up a merge.
    floor = max_bytes // 4 // len(chosen) + 1
    return {p: floor + max_bytes * 3 // 4 * backlog[p] // total for p in sorted(chosen)}


async def _read_log(
    read: Read, log_id: int, offset: int, stop: int, max_bytes: int | None
) -> tuple[pa.Table, int]:
    parts, room = [], max_bytes or 1 << 62
    while offset < stop and room > 0:
        records, following = await read(log_id, offset, stop, min(room, 64 * MIB))
        records, following = records.select(_COLUMNS), min(following, stop)
        size = records.nbytes
        if size > 2 * room and len(records) > 1:
            # A reader gives whole row groups. The copy lets the rest of this one go.
            count = max(len(records) * room // size, 1)
            following, size = records["offset"][count].as_py(), room
            records = records.take(np.arange(count))
        parts.append(records)
        offset, room = following, room - size
    return pa.concat_tables(parts), offset


def _merge(block: Block, parts: Mapping[int, pa.Table], unfinished: Sequence[int]) -> Block:
    # A record waits for those before it in its log, so it takes the newest time among them.
    times = [np.maximum.accumulate(part["timestamp"].to_numpy()) for part in parts.values()]
    order = np.argsort(np.concatenate(times), kind="stable")
    merged = Block(block.records.take(order), block.start, block.end)
    partitions = merged.records["partition"].to_numpy()
    last = np.full(max(parts) + 1, -1)
    last[partitions] = np.arange(len(partitions))
    # What a log has not given yet may belong before anything that follows its last record.
    return merged.head(int(last[unfinished].min()) + 1) if unfinished else merged
