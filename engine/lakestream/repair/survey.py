"""Compares the database with the objects: what each lacks, and how far each log may have come.

An offset that the lost commits issued is in a WAL object that the database does not know, or below
the log end that GC recorded before it deleted that object. So the sum of the two is past them all.
Inline batches leave no such trace: a log that may have had any also leaps past what the database
could hold.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass
from typing import TypeVar

from lakestream.api.errors import DamagedObject, MissingObject
from lakestream.api.logs import LogState, is_pack
from lakestream.api.topics import Profile, TopicSettings
from lakestream.metadata.log import objects
from lakestream.objects.store import ObjectStore
from lakestream.repair import sql
from lakestream.repair.replay import Progress
from lakestream.repair.salvage import Section, sections_of
from lakestream.repair.verify import Damage, pin_damage
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.cluster.pairing import DATA_FOLDERS
from lakestream.storage.compaction import packs
from lakestream.storage.engine import Engine
from lakestream.storage.formats import checked_json, parquet
from lakestream.storage.gc.collector import LOG_ENDS

_T = TypeVar("_T")

# More records than the bounds on inline bytes let wait for compaction, or for the journal.
INLINE_LEAP = 1_000_000_000
_PAGE = 20_000


@dataclass(frozen=True)
class Survey:
    """How the database differs from the object store."""

    logs: dict[int, sql.Log]
    ends: dict[int, int]  # For each log that may have come further, an offset past all it issued.
    inline: set[int]  # Those of them that may have had records in the database alone.
    unknown: list[str]  # Objects that the database does not know.
    sections: list[Section]  # Of the writers' WAL objects among them.
    missing: list[Damage]  # Entries whose objects are gone.
    unpinned: list[Damage]  # Files of zero-copy tables that are gone.


async def survey(engine: Engine, progress: Progress) -> Survey:
    store = engine.objects
    catalog = await engine.catalog.refresh()
    unknown, gone = await _compare(engine, progress)
    missing = [
        Damage(*row, "is missing") for row in await engine.metadata.scan(sql.ranges_in, gone)
    ]
    pinned = await engine.metadata.scan(sql.pinned, gone)
    unpinned = [pin_damage(table, pin, "is missing") for table, pin in pinned]
    flushed = [key for key in unknown if key.startswith("wal/") and not is_pack(key)]
    progress("Reading the objects that came later", 0, 1)
    found = await map_bounded(flushed, lambda key: sections_of(store, key), 8)
    sections = [section for some in found for section in some]
    unindexed = Counter[int]()
    for section in sections:
        unindexed[section.log_id] += section.records
    compacted = await _compacted_ends(store, unknown)
    # Last, so that it covers any object that GC deleted before it could be read.
    recorded = await read_or_empty(store, LOG_ENDS, dict[int, int])
    logs, ends, inline = await engine.metadata.scan(sql.load_logs), {}, set()
    for log_id, log in logs.items():
        if log.state == LogState.MIRRORING:
            continue  # Its offsets are the source's, and the mirror copies the same records again.
        end = max(log.end_offset, recorded.get(log_id, 0)) + unindexed[log_id]
        stream = catalog.by_log.get(log_id)
        may_inline = stream and TopicSettings.of(stream.config).profile is not Profile.STANDARD
        # A stream may have left the Standard profile after the backup. Its compacted objects show
        # that by ending beyond its WAL objects, but only until GC records a later end.
        if may_inline or compacted[log_id] > end or recorded.get(log_id, 0) > log.end_offset:
            end = max(end, compacted[log_id] + unindexed[log_id]) + INLINE_LEAP
            inline.add(log_id)
        if end > log.end_offset:
            ends[log_id] = end
    return Survey(logs, ends, inline, sorted(unknown), sections, sorted(missing), sorted(unpinned))


async def read_or_empty(store: ObjectStore, key: str, kind: type[_T]) -> _T:
    try:
        return await checked_json.read_document(store, key, kind)
    except MissingObject:
        return kind()


async def _compare(engine: Engine, progress: Progress) -> tuple[list[str], list[str]]:
    """Gives the unknown and the missing objects, by listings: a request for each takes hours."""
    scan, unknown, listed = engine.metadata.scan, list[str](), set[int]()
    total = await scan(sql.count_objects)
    for folder in DATA_FOLDERS:
        async for page in engine.objects.list(folder):
            ours = [key for key, _ in page if objects.time_of(key)]
            listed.update(map(hash, ours))
            unknown += await scan(objects.unknown, ours)
            progress("Listing the objects", min(len(listed), total), total)

    async def is_gone(key: str) -> bool:
        with contextlib.suppress(MissingObject):
            await engine.objects.size(key)
            return False
        return True

    missing, after = [], ""
    while keys := await scan(sql.indexed_after, after, _PAGE):
        unlisted, after = [key for key in keys if hash(key) not in listed], keys[-1]
        answers = await map_bounded(unlisted, is_gone, 8)
        missing += [key for key, answer in zip(unlisted, answers, strict=True) if answer]
    return unknown, missing


async def _compacted_ends(store: ObjectStore, unknown: list[str]) -> Counter[int]:
    """Each log's highest end in the packs and the Parquet files among these objects."""
    ends = Counter[int]()

    async def find_end(key: str) -> None:
        with contextlib.suppress(DamagedObject):
            log_id, end = await parquet.read_log_and_end(store, key)
            ends[log_id] = max(ends[log_id], end)

    async def find_packed_ends(key: str) -> None:
        with contextlib.suppress(DamagedObject):
            for log_id, end in packs.log_ends(key, await store.get(key)).items():
                ends[log_id] = max(ends[log_id], end)

    await map_bounded([key for key in unknown if key.endswith(".parquet")], find_end, 8)
    await map_bounded(filter(is_pack, unknown), find_packed_ends, 4)
    return ends
