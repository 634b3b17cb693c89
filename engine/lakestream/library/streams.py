"""Writes to and reads from a whole stream. Both handles follow an increase of its partitions."""

import random
from collections import defaultdict
from collections.abc import Iterable

from lakestream.api.records import Record
from lakestream.api.streams import Stream
from lakestream.library.handles import Handle, record_list
from lakestream.library.reading import DEFAULT_BYTES, DEFAULT_RECORDS, LogView
from lakestream.library.values import ReadResult, StreamLayout, StreamPosition
from lakestream.storage.engine import Engine


class _StreamHandle(Handle):
    def __init__(self, role: str, engine: Engine, stream: Stream, parent: Handle) -> None:
        super().__init__(f"the {role} of {stream.full_name}", parent)
        self._engine, self._stream = engine, stream

    @property
    def layout(self) -> StreamLayout:
        """The stream's logs, as of at most about a second ago."""
        self._stream = self._engine.catalog.current.by_id.get(self._stream.id, self._stream)
        return StreamLayout(self._stream.log_ids)


class StreamWriter(_StreamHandle):
    """Routes records to a stream's partitions. Get one from `StreamCatalog.open_writer`."""

    def __init__(self, engine: Engine, stream: Stream, parent: Handle) -> None:
        super().__init__("writer", engine, stream, parent)
        # Short-lived writers would otherwise all fill partition 0.
        self._round_robin = random.randrange(len(stream.log_ids))

    async def write(
        self, records: Record | Iterable[Record], *, partition: int | None = None
    ) -> list[StreamPosition]:
        """Stores the records, and returns each one's position once all are durable.

        Without `partition`, a record goes where its key hashes to, and those without a key go
        together to the next partition in turn. It raises what `Log.append` does. Each log takes its
        share whole, but if a store fails, some logs may have theirs and others not.
        """
        self._check_open()
        layout, listed = self.layout, record_list(records)
        if partition is None and any(record.key is None for record in listed):
            self._round_robin += 1
        by_log: dict[int, list[Record]] = defaultdict(list)
        places = []
        for record in listed:
            if partition is not None:
                log_id = layout.resolve_for_write(partition)
            elif record.key is not None:
                log_id = layout.resolve_for_write(record.key)
            else:
                log_id = layout.log_ids[self._round_robin % layout.log_count]
            places.append((log_id, len(by_log[log_id])))
            by_log[log_id].append(record)
        stored = await self._engine.logs.append_records(list(by_log.items())) if by_log else []
        first = {log_id: at.offset for log_id, (at, _) in zip(by_log, stored, strict=True)}
        return [StreamPosition(log_id, first[log_id] + place) for log_id, place in places]


class StreamReader(_StreamHandle):
    """Reads any log of a stream by its id. Get one from `StreamCatalog.open_reader`."""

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
        """Reads like `Log.read_entries`. Raises `InvalidArgument` for a log of another stream."""
        self._check_open()
        if log_id not in self.layout.log_ids:
            await self._engine.catalog.refresh()
        position = self.layout.position(log_id, start)
        log = LogView(self._engine, position.log_id)
        return await log.read(position.offset, max_records=max_records, max_bytes=max_bytes)
