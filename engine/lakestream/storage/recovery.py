"""Going on after the database was restored from a backup.

An offset that the lost commits issued is in a WAL object that the database does not know, or below
the log end that GC recorded before it deleted that object. So the sum of the two is past them all.
Inline batches leave no such trace: a log that had any also leaps past what the database could hold.
Every step can be repeated: the watermark, which lets the roles start, moves last.
"""

import contextlib
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass

from lakestream.api.errors import DamagedObject, MissingObject, StoresNotPaired
from lakestream.api.topics import TopicSettings
from lakestream.api.units import MIB
from lakestream.metadata import cluster, logs, migrations, objects, recovery
from lakestream.metadata.cluster import ClusterRow
from lakestream.metadata.connections import sqlite_file
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.storage import parquet, wal
from lakestream.storage.background import each
from lakestream.storage.collection import LOG_ENDS
from lakestream.storage.documents import read_document, write_document
from lakestream.storage.engine import Engine, EngineOptions
from lakestream.storage.pairing import DATA_FOLDERS, MARKER, Marker, read_marker, write_marker
from lakestream.storage.verification import Damage, verify

SET_ASIDE = "set-aside"
# More ids and versions than can be issued between two writes of the marker.
_LEAP = 10_000_000
# More records than the bound on inline bytes lets wait for compaction.
_INLINE_LEAP = 1_000_000_000


@dataclass(frozen=True)
class Plan:
    row: ClusterRow
    marker: Marker
    moves: dict[int, tuple[int, int]]  # For each log, its end as restored and its new end.
    unknown: list[str]
    missing: list[Damage]


@contextlib.asynccontextmanager
async def open_unpaired(*, metadata: str, storage: str) -> AsyncIterator[Engine]:
    """An engine that runs nothing in the background, and checks no pairing."""
    objects = open_object_store(storage)
    async with contextlib.aclosing(MetadataStore(metadata)) as store:
        yield Engine(store, objects, storage, EngineOptions())


def open_existing(*, metadata: str, storage: str) -> contextlib.AbstractAsyncContextManager[Engine]:
    """`open_unpaired` for a URL that a person typed: it creates no SQLite file."""
    if (file := sqlite_file(metadata)) and not file.exists():
        raise StoresNotPaired(f"there is no database at {file}")
    return open_unpaired(metadata=metadata, storage=storage)


async def paired(engine: Engine) -> None:
    """Raises unless the stores hold one cluster. Unlike a role's start, it initialises nothing."""
    marker = await read_marker(engine.objects)
    if marker is None:
        raise StoresNotPaired(f"{engine.storage_url} holds no cluster: it has no {MARKER}")
    row, _ = await engine.metadata.read(cluster.inspect)
    cluster.check_identity(row.identity if row else None, marker.identity)


async def plan_recovery(engine: Engine) -> Plan | None:
    """None when the stores are paired as they are. Changes nothing."""
    found = await read_marker(engine.objects)
    row, _ = await engine.metadata.read(cluster.inspect)
    if found:
        # An empty or foreign database cannot be mended: only the watermark may differ.
        cluster.check_identity(row.identity if row else None, found.identity._replace(watermark=0))
    if row is None or (found and row.identity.watermark >= found.watermark):
        return None
    catalog = await engine.catalog.refresh()
    missing = [damage async for damage in verify(engine) if damage.cause == "is missing"]
    if found is None and missing:
        raise StoresNotPaired(
            f"the object store has neither {MARKER} nor {missing[0].key}: correct the storage URL"
        )
    unknown: list[str] = []
    for folder in DATA_FOLDERS:
        async for page in engine.objects.list(folder):
            ours = [key for key, _ in page if objects.time_of(key)]
            unknown += await engine.metadata.read(objects.unknown, ours)
    unindexed: Counter[int] = Counter()

    async def count(key: str) -> None:
        # One that is damaged was never uploaded whole, and so never committed.
        with contextlib.suppress(DamagedObject):
            for section in wal.sections(key, await engine.objects.get(key)):
                unindexed[section.log_id] += section.records

    await each([key for key in unknown if key.startswith("wal/")], count, 8)
    recorded = await _recorded_ends(engine)
    compacted = await _compacted_ends(engine, unknown)
    moves = {}
    for log_id, log in (await engine.metadata.read(logs.load)).items():
        end = max(log.end_offset, recorded.get(log_id, 0)) + unindexed[log_id]
        stream = catalog.by_log.get(log_id)
        # A stream may have become LowLatency after the backup.
        if compacted[log_id] > end or (stream and TopicSettings.of(stream.config).low_latency):
            end = max(end, compacted[log_id] + unindexed[log_id]) + _INLINE_LEAP
        if end > log.end_offset:
            moves[log_id] = log.end_offset, end
    marker = found or Marker(*row.identity, row.next_log_id, row.next_producer_id)
    return Plan(row, marker, moves, sorted(unknown), missing)


async def recover(engine: Engine, plan: Plan) -> None:
    ends = {log_id: end for log_id, (_, end) in plan.moves.items()}
    await write_document(engine.objects, LOG_ENDS, await _recorded_ends(engine) | ends)
    await each(plan.unknown, lambda key: _set_aside(engine, key), 4)
    row, marker = plan.row, plan.marker
    version = max(row.catalog_version + _LEAP, row.now)
    counters = {
        "watermark": max(row.identity.watermark, marker.watermark) + _LEAP,
        "next_log_id": max(row.next_log_id, marker.next_log_id) + _LEAP,
        "next_producer_id": max(row.next_producer_id, marker.next_producer_id) + _LEAP,
        "catalog_version": version,
        "catalog_removal_version": version,
    }
    lost = [(damage.log_id, damage.start, damage.end) for damage in plan.missing]
    await engine.metadata.write(migrations.migrate)
    resumed = await engine.metadata.write(recovery.resume, counters, ends, lost)
    await write_marker(engine.objects, resumed)


async def _recorded_ends(engine: Engine) -> dict[int, int]:
    try:
        return await read_document(engine.objects, LOG_ENDS, dict[int, int])
    except MissingObject:
        return {}


async def _compacted_ends(engine: Engine, keys: list[str]) -> Counter[int]:
    """For each log, the highest end among these objects."""
    ends: Counter[int] = Counter()

    async def look(key: str) -> None:
        with contextlib.suppress(DamagedObject):
            log_id, end = await parquet.read_log_and_end(engine.objects, key)
            ends[log_id] = max(ends[log_id], end)

    await each([key for key in keys if key.endswith(".parquet")], look, 8)
    return ends


async def _set_aside(engine: Engine, key: str) -> None:
    step = 16 * MIB
    with tempfile.SpooledTemporaryFile(step) as file:
        for position in range(0, await engine.objects.size(key), step):
            file.write(await engine.objects.get_range(key, position, step))
        await engine.objects.put_file(f"{SET_ASIDE}/{key}", file)
    await engine.objects.delete([key])
