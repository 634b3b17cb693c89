"""Keeps the rows of the records that overtook a truncate event, in other partitions.

A row does not say where its event stood in the source's log, so the last records that the table has
of each partition are read again. Where one from before the truncation follows one from after it,
Connect was sending both again, and the later one is yet to come once more.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from lakestream.schemas.columns.hints import Rules
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.progress import ProgressTracker
from lakestream.tables.prepare import places
from lakestream.tables.prepare.block import Block
from lakestream.tables.prepare.former_schemas import Decoders
from lakestream.tables.prepare.rereading import read_again
from lakestream.tables.sink import Rewrite
from lakestream.tables.source_history import Place
from lakestream.tables.state import digest
from lakestream.tables.toolkit.columns import OFFSET, PARTITION, TIMESTAMP, plain_schema

_FIRST_WINDOW = 8


@dataclass(frozen=True)
class Survivors:
    """The rows that a truncation leaves."""

    offsets: Mapping[int, int]  # By partition: the first that is from after it.
    since_ms: int  # An earlier topic of the same name had the same offsets, at earlier times.

    def among(self, rows: pa.Table) -> pa.Table:
        partitions, offsets, micros = (
            rows[name].cast(pa.int64()).fill_null(-1).to_numpy()
            for name in (PARTITION, OFFSET, TIMESTAMP)
        )
        kept = np.zeros(len(rows), bool)
        for partition, first in self.offsets.items():
            kept |= (partitions == partition) & (offsets >= first)
        return rows.filter(kept & (micros // 1000 >= self.since_ms))

    def rewrite_of(self, table: ClaimedTable) -> Rewrite:
        """Removes all other rows. Doing that twice does no harm."""
        assert table.claim is not None
        schema, name = plain_schema(table.loaded.schema), digest(dict(self.offsets), self.since_ms)
        return Rewrite(name, schema, lambda rows: self.among(rows).cast(schema), table.claim.text())


@dataclass
class Overtakers:
    """Looks for them before the block that has the truncate event."""

    tracker: ProgressTracker
    scanner: LogScanner
    decoders: Decoders

    async def of(self, truncation: Place, block: Block) -> Survivors | None:
        """Returns None if the table has no row from after the truncation."""
        others = [p for p in block.start if p != truncation.partition]
        bounds, firsts = await self.tracker.bounds() if others else {}, self.tracker.progress.first
        offsets, times = dict(block.start), []
        for partition in others:
            floor = max(bounds[partition].start, firsts.get(partition, 0))
            end, window, passed = block.start[partition], _FIRST_WINDOW, False
            while end > floor and not passed:
                start = max(floor, end - window)
                passed, later = await self._last_ones(truncation, partition, start, end)
                if later:
                    offsets[partition] = later[0]
                    times.append(later[1])
                end, window = start, window * 4
        if not times:
            return None
        # A sink that is not atomic may hold part of the block already.
        return Survivors(offsets, min(*times, int(block.records["timestamp"].to_numpy().min())))

    async def _last_ones(
        self, truncation: Place, partition: int, start: int, end: int
    ) -> tuple[bool, tuple[int, int] | None]:
        """Whether any of these records precede the truncation, and the first offset and the least
        timestamp of those that come after them."""
        passed, later = False, None
        while start < end:
            log_ids = self.tracker.stream.log_ids
            block = await read_again(self.scanner, log_ids, self.decoders, partition, start, end)
            decoder, records = await self.decoders.of(block.start, block.end), block.records
            decoder.rules = Rules()  # No row may keep its event from being read.
            decoded = await decoder.values(records["value"], None, records["headers"])
            sources = [places.source_of(run) for run in decoded.runs]
            for place in places.places_of(records, sources).values():
                if place.precedes(truncation):
                    passed, later = True, None
                else:
                    first, time = later or (place.offset, place.timestamp)
                    later = first, min(time, place.timestamp)
            start = block.end[partition]
        return passed, later
