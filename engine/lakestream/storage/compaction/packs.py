"""Packs the many small entries of many logs into a few WAL objects. No I/O.

A pack holds batches as a consumer gets them, with their offsets and any LogAppendTime, so entries
of different append times can be joined.
"""

from collections.abc import Iterable, Iterator, Sequence

import google_crc32c

from lakestream.api.logs import PACK_SUFFIX, Extent, IndexEntry, Tier
from lakestream.api.values import Bytes
from lakestream.metadata.log.append import Append
from lakestream.metadata.log.objects import new_name
from lakestream.records import header
from lakestream.storage.formats import wal

Source = tuple[IndexEntry, memoryview]
Run = Sequence[Source]  # Neighbouring entries of one log, which become one.


def pack_key(now_ms: int) -> str:
    return f"wal/{new_name(now_ms)}{PACK_SUFFIX}"


def share_out(
    logs: Iterable[Sequence[Source]], entry_bytes: int, pack_bytes: int
) -> Iterator[list[Run]]:
    """Yields the runs of each pack. `logs` are in the order of their ids."""
    runs: list[Run] = []
    size = 0
    for sources in logs:
        for run in _runs(sources, entry_bytes):
            runs.append(run)
            size += sum(len(data) for _, data in run)
            if size >= pack_bytes:
                yield runs
                runs, size = [], 0
    if runs:
        yield runs


def encode(key: str, runs: Sequence[Run]) -> tuple[bytes, list[IndexEntry]]:
    """The object, and the index entry of each run."""
    sections = [
        Append(
            log_id=run[0][0].log_id,
            data=run[0][1] if len(run) == 1 else b"".join(data for _, data in run),
            records=sum(entry.records for entry, _ in run),
            max_timestamp=max(entry.max_timestamp for entry, _ in run),
            log_append_time=False,
            sequence=None,
            session=0,
        )
        for run in runs
    ]
    data, positions = wal.encode(sections)
    return data, [
        IndexEntry(
            log_id=section.log_id,
            start=run[0][0].start,
            end=run[-1][0].end,
            tier=Tier.WAL,
            records=section.records,
            size=len(section.data),
            max_timestamp=section.max_timestamp,
            first_append_time=run[0][0].first_append_time,
            append_time=run[-1][0].append_time,
            log_append_time=False,
            key=key,
            extents=(Extent(position, len(section.data)),),
            checksum=google_crc32c.value(section.data),
        )
        for run, section, position in zip(runs, sections, positions, strict=True)
    ]


def log_ends(key: str, data: Bytes) -> dict[int, int]:
    """Checks a whole pack, and gives the offset at which each log ends in it."""
    sections = wal.sections(key, data)
    ends, position = {}, wal.first_position(len(sections))
    for section in sections:
        first_offset, *_ = header.PREFIX.unpack_from(data, position)
        ends[section.log_id] = first_offset + section.records
        position += section.length
    return ends


def _runs(sources: Sequence[Source], entry_bytes: int) -> Iterator[Run]:
    """An entry is read whole, so it stays small. Its offsets count up, so a gap ends it too."""
    first = size = 0
    for place, (entry, data) in enumerate(sources):
        if size and (size + len(data) > entry_bytes or entry.start != sources[place - 1][0].end):
            yield sources[first:place]
            first, size = place, 0
        size += len(data)
    yield sources[first:]
