"""Appends of records. They take the path that a Kafka producer's batches take."""

from collections.abc import Iterable, Mapping

from lakestream.api.errors import InvalidRecord
from lakestream.api.records import Record
from lakestream.library.values import EntryMetadata
from lakestream.storage.logs import Logs


def listed(records: Record | Iterable[Record]) -> list[Record]:
    found = [records] if isinstance(records, Record) else list(records)
    for record in found:
        if not isinstance(record, Record):
            raise InvalidRecord(f"expected a lakestream.Record, not {type(record).__name__}")
    return found


async def append(logs: Logs, by_log: Mapping[int, list[Record]]) -> dict[int, EntryMetadata]:
    """One entry for each log of one stream. If any is invalid, none is stored."""
    stored = await logs.append_records(list(by_log.items()))
    return {
        log_id: EntryMetadata(
            at.offset, at.offset + len(records), len(records), size, at.append_time
        )
        for (log_id, records), (at, size) in zip(by_log.items(), stored, strict=True)
    }
