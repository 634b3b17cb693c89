"""Appends of records. They take the path that a Kafka producer's batches take."""

import asyncio
from collections.abc import Iterable, Mapping

from lakestream.api.errors import InvalidRecord, PartitionLifecycleFenced
from lakestream.api.records import Record
from lakestream.api.topics import TopicSettings
from lakestream.library.values import EntryMetadata
from lakestream.records import batches
from lakestream.storage.engine import Engine


def listed(records: Record | Iterable[Record]) -> list[Record]:
    found = [records] if isinstance(records, Record) else list(records)
    for record in found:
        if not isinstance(record, Record):
            raise InvalidRecord(f"expected a lakestream.Record, not {type(record).__name__}")
    return found


async def append(engine: Engine, by_log: Mapping[int, list[Record]]) -> dict[int, EntryMetadata]:
    """One entry for each log of one stream. If any is invalid, none is stored."""
    stream = engine.catalog.current.by_log.get(log_id := next(iter(by_log)))
    if stream is None:
        raise PartitionLifecycleFenced(f"log {log_id} belongs to a stream that was dropped")
    settings = TopicSettings.of(stream.config)
    encoded = {log_id: batches.encode(records) for log_id, records in by_log.items()}
    checked = {
        log_id: batches.validate(
            data, max_batch_bytes=settings.max_batch_bytes, require_keys=settings.compact
        )
        for log_id, data in encoded.items()
    }
    # Never the LowLatency shortcut: it would let a small append overtake one that waits here.
    await engine.writer.room(sum(map(len, encoded.values())))
    queued = [engine.writer.append(i, encoded[i], checked[i], settings=settings) for i in by_log]
    entries = {}
    answers = await asyncio.gather(*queued, return_exceptions=True)
    for (log_id, records), answer in zip(by_log.items(), answers, strict=True):
        if isinstance(answer, BaseException):
            raise answer
        count, size = len(records), len(encoded[log_id])
        end = answer.offset + count
        entries[log_id] = EntryMetadata(answer.offset, end, count, size, answer.append_time)
    return entries
