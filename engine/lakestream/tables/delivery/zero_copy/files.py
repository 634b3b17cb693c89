"""Describes compacted objects for a zero-copy table, and writes those that it cannot share."""

from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.api.logs import IndexEntry
from lakestream.api.pins import Pin
from lakestream.records.arrow import SCHEMA
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.storage.read.loader import ReadUnit

_NO_TIMESTAMP = -1  # No record has a lower one.
_OFFSET, _TIMESTAMP = map(SCHEMA.get_field_index, ("offset", "timestamp"))


@dataclass
class TableFiles:
    """Makes the pins of a table's next snapshot. None counts until that is committed."""

    rewriter: Rewriter

    async def shared(self, entry: IndexEntry, partition: int) -> Pin:
        """Describes an object of the index. Only its footer is read."""
        footer = (await self.rewriter.loader.footer(entry)).metadata
        groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
        return Pin(
            entry,
            partition,
            plain_size=sum(group.plain_size for group in entry.groups),
            min_offset=groups[0].column(_OFFSET).statistics.min,
            max_offset=groups[-1].column(_OFFSET).statistics.max,
            min_timestamp=min(group.column(_TIMESTAMP).statistics.min for group in groups),
            shared=True,
        )

    async def written(
        self,
        old: Sequence[IndexEntry],
        partition: int,
        *,
        start: int = 0,
        since_ms: int = _NO_TIMESTAMP,
    ) -> Pin | None:
        """Writes the entries' records from an offset and a time on. None if there are none."""

        def kept(_: ReadUnit, rows: pa.Table) -> pa.Table:
            return rows.filter((pc.field("offset") >= start) & (pc.field("timestamp") >= since_ms))

        new, _ = await self.rewriter.write(old, start, kept)
        if new is None:
            return None
        entry = new._replace(start=max(new.start, start))
        return (await self.shared(entry, partition))._replace(shared=False)
