"""Writing to and reading from a whole stream. Both follow an increase of its partitions."""

import random
from collections import defaultdict
from collections.abc import Iterable

from lakestream.api.records import Record
from lakestream.api.streams import Stream
from lakestream.library import writing
from lakestream.library.handles import Handle
from lakestream.library.reading import DEFAULT_BYTES, DEFAULT_RECORDS, LogView
from lakestream.library.values import ReadResult, StreamLayout, StreamPosition
from lakestream.storage.engine import Engine


class _StreamHandle(Handle):
    def __init__(self, role: str, engine: Engine, stream: Stream, parent: Handle) -> None:
        super().__init__(f"the {role} of {stream.full_name}", parent)
        self._engine, self._stream = engine, stream

    @property
    def layout(self) -> StreamLayout:
        """At most about a second old."""
        self._stream = self._engine.catalog.current.by_id.get(self._stream.id, self._stream)
        return StreamLayout(self._stream.log_ids)


class StreamWriter(_StreamHandle):
    def __init__(self, engine: Engine, stream: Stream, parent: Handle) -> None:
        super().__init__("writer", engine, stream, parent)
        # Short-lived writers would otherwise all fill partition 0.
        self._turn = random.randrange(len(stream.log_ids))

    async def write(
        self, records: Record | Iterable[Record], *, partition: int | None = None
    ) -> list[StreamPosition]:
        """Gives each record's position once all are durable. Each log takes its share whole.

        Without `partition`, a record goes where its key hashes to, and those without a key go
        together to the next partition in turn.
        """
        self._check_open()
        layout, listed = self.layout, writing.listed(records)
        if partition is None and any(record.key is None for record in listed):
            self._turn += 1
        by_log: dict[int, list[Record]] = defaultdict(list)
        places = []
        for record in listed:
            if partition is not None:
                log_id = layout.resolve_for_write(partition)
            elif record.key is not None:
                log_id = layout.resolve_for_write(record.key)
            else:
                log_id = layout.log_ids[self._turn % layout.log_count]
            places.append((log_id, len(by_log[log_id])))
            by_log[log_id].append(record)
        entries = await writing.append(self._engine.logs, by_log) if by_log else {}
        return [StreamPosition(log_id, entries[log_id].offset + place) for log_id, place in places]


class StreamReader(_StreamHandle):
    def __init__(self, engine: Engine, stream: Stream, parent: Handle) -> None:
        super().__init__("reader", engine, stream, parent)

    async def read(
        self,
        log_id: int,
        start: int = 0,
        *,
        max_records: int = DEFAULT_RECORDS,
        max_bytes: int = DEFAULT_BYTES,
    ) -> ReadResult:
        """As `Log.read_entries`."""
        self._check_open()
        if log_id not in self.layout.log_ids:
            await self._engine.catalog.refresh()
        position = self.layout.position(log_id, start)
        log = LogView(self._engine, position.log_id)
        return await log.read(position.offset, max_records=max_records, max_bytes=max_bytes)
