"""Reads a block: the records of all of a stream's partitions that go into one commit.

Its records stand in the order in which they take effect, so any prefix of a block is a block. A
record's position, throughout this package, is its index in the block.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakestream.metadata.log.scans import LogRange
from lakestream.schemas.columns.decoded import Positions
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.prepare.decodings import Decodings
from lakestream.tables.sink import Offsets


@dataclass(frozen=True)
class Block:
    """Records, and the offsets of each partition between which they lie."""

    records: pa.Table  # The columns partition, offset, timestamp, key, value and headers.
    start: Offsets
    end: Offsets
    decodings: Decodings | None = None  # Where other tables may have the same records.

    def __len__(self) -> int:
        return len(self.records)

    def head(self, count: int) -> "Block":
        """Returns the block of the first `count` records."""
        if count >= len(self):
            return self
        end = {**self.end, **first_offsets(self.records.slice(count))}
        return Block(self.records.slice(0, count), self.start, end, self.decodings)

    def locate(self, position: int) -> str:
        """Names a record's partition and offset, for a message."""
        partition, offset = (self.records[name][position] for name in ("partition", "offset"))
        return f"partition {partition}, offset {offset}"


def bytes_of(keys: pa.ChunkedArray, values: pa.ChunkedArray, headers: pa.ChunkedArray) -> Positions:
    """Returns about the size of each record."""

    def lengths(texts: pa.Array | pa.ChunkedArray) -> Positions:
        return np.asarray(pc.binary_length(texts).fill_null(0).to_numpy(), np.int64)

    sizes = lengths(keys) + lengths(values)
    names, texts = pc.list_flatten(headers).flatten()
    owners = np.repeat(np.arange(len(sizes)), pc.list_value_length(headers).fill_null(0).to_numpy())
    np.add.at(sizes, owners, lengths(names) + lengths(texts) + 8)
    return sizes


def first_offsets(records: pa.Table) -> dict[int, int]:
    partitions, first = np.unique(records["partition"].to_numpy(), return_index=True)
    offsets = records["offset"].to_numpy()[first]
    return dict(zip(partitions.tolist(), offsets.tolist(), strict=True))


async def read_block(
    scanner: LogScanner,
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
    of the logs: by offset within a partition, then by timestamp, then by partition number. Any
    other is by partition. A damaged object raises only when nothing else can be delivered.
    """
    behind = [p for p in sorted(goal) if goal[p] > start[p]]
    stops = goal if max_records is None else {p: min(goal[p], start[p] + max_records) for p in goal}
    wanted = [LogRange(log_ids[p], start[p], stops[p]) for p in behind]
    records, ends, damage = await scanner.scan(wanted, max_bytes, from_each=merged)
    # A gap, such as the billion offsets that a recovery passes, must not take a commit per step.
    cut_short = [n for n, p in enumerate(behind) if ends[n] == stops[p] < goal[p]]
    if in_gaps := cut_short and np.setdiff1d(cut_short, records["range"].to_numpy()).tolist():
        del records
        for n in in_gaps:
            wanted[n] = wanted[n]._replace(end=goal[behind[n]])
        records, ends, damage = await scanner.scan(wanted, max_bytes, from_each=merged)
    partitions = np.array(behind, np.int32)[records["range"].to_numpy()]
    records = records.set_column(0, "partition", pa.array(partitions))
    block = Block(records, start, {**start, **dict(zip(behind, ends, strict=True))})
    if merged and len(behind) > 1:
        unfinished = [partition for partition in behind if block.end[partition] < goal[partition]]
        block = await asyncio.to_thread(_merge, block, unfinished)
    if damage and (max_bytes is None or block.end == start):
        raise damage
    return block if max_records is None else block.head(max_records)


def _merge(block: Block, unfinished: Sequence[int]) -> Block:
    partitions, stamps = (block.records[name].to_numpy() for name in ("partition", "timestamp"))
    edges = [0, *(np.flatnonzero(np.diff(partitions)) + 1).tolist(), len(block)]
    # A record waits for those before it in its log, so it takes the newest time among them.
    times = [np.maximum.accumulate(stamps[first:end]) for first, end in pairwise(edges)]
    order = np.argsort(np.concatenate(times), kind="stable")
    merged = Block(block.records.take(order), block.start, block.end)
    last = np.full(max(block.end) + 1, -1)
    last[partitions[order]] = np.arange(len(partitions))
    # What a log has not given yet may belong before anything that follows its last record.
    return merged.head(int(last[unfinished].min()) + 1) if unfinished else merged
