"""Lets a cluster go on after its database was restored from a backup, reusing no offset.

An offset that the lost commits issued is in a WAL object that the database does not know, or below
the log end that GC recorded before it deleted that object. So the sum of the two is past them all.
Inline batches leave no such trace: a log that may have had any also leaps past what the database
could hold.

Processes may still use the database that the backup came from, so they are fenced off first, and
what they acknowledged until then is counted too. Every step can be repeated: the watermark, which
lets the roles start, moves last.
"""

import asyncio
import contextlib
import posixpath
import secrets
import tempfile
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from msgspec.structs import replace

from lakestream.api.errors import DamagedObject, MissingObject, StoresNotPaired, StoreUnavailable
from lakestream.api.logs import is_pack
from lakestream.api.topics import Profile, TopicSettings
from lakestream.api.units import MIB
from lakestream.metadata import dialect, migrations
from lakestream.metadata.cluster import identity, processes
from lakestream.metadata.cluster.identity import LEAP, ClusterRow
from lakestream.metadata.connections import sqlite_file
from lakestream.metadata.log import objects, transactional_ids
from lakestream.metadata.store import MetadataStore
from lakestream.objects import open_object_store
from lakestream.repair import sql
from lakestream.repair.verify import Damage, verify
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.cluster import fence
from lakestream.storage.cluster.pairing import DATA_FOLDERS, MARKER, Marker, marker_in, read_marker
from lakestream.storage.compaction import packs
from lakestream.storage.engine import Engine
from lakestream.storage.formats import checked_json, parquet, wal
from lakestream.storage.gc.collector import DELETIONS, LOG_ENDS
from lakestream.storage.options import EngineOptions
from lakestream.transactions.sql import steps

_T = TypeVar("_T")

SET_ASIDE = "set-aside"
_FENCE_ATTEMPTS = 3
_PAGE = 1000
_CLOCK_RATE_SLACK = 1.05
# More records than the bound on inline bytes lets wait for compaction.
INLINE_LEAP = 1_000_000_000


@dataclass(frozen=True)
class Plan:
    """What a recovery is going to do, for the person who confirms it."""

    row: ClusterRow
    marker: Marker
    moves: dict[int, tuple[int, int]]  # For each log, its end as restored and its new end.
    unknown: list[str]  # Objects that the database does not know. They are set aside.
    missing: list[Damage]  # Entries whose objects are gone. They leave the index.


@contextlib.asynccontextmanager
async def open_unpaired(*, metadata: str, storage: str) -> AsyncIterator[Engine]:
    """Opens an engine that runs nothing in the background, and checks no pairing."""
    objects = open_object_store(storage)
    async with contextlib.aclosing(MetadataStore(metadata, allow_read_only=True)) as store:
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
    row, _ = await engine.metadata.read(identity.inspect)
    identity.check_identity(row.identity if row else None, marker.identity)


async def plan_recovery(engine: Engine, *, of_a_copy: bool = False) -> Plan | None:
    """Plans a recovery, changing nothing. Returns None if the stores are paired as they are.

    A copy that lacks nothing is paired, and so is its original. `of_a_copy` plans for it anyway.
    """
    found = await read_marker(engine.objects)
    row, _ = await engine.metadata.read(identity.inspect)
    if found:
        # An empty or foreign database cannot be mended: only the watermark may differ.
        identity.check_identity(row.identity if row else None, found.identity._replace(watermark=0))
    if row is None or (found and row.identity.watermark >= found.watermark and not of_a_copy):
        return None
    return await _survey(engine, row, found)


async def has_live_roles(engine: Engine) -> bool:
    return bool(await engine.metadata.read(processes.live))


async def recover(engine: Engine, plan: Plan) -> Plan:
    """Carries the plan out, and returns it with what was acknowledged since it was made."""
    # A trial write: a login that cannot write would stop every role, and never let them start.
    await engine.metadata.write(partial(identity.advance, next_log_id=0), watermark=False)
    for _ in range(_FENCE_ATTEMPTS):
        barrier = await _raise_fence(engine, plan)
        await asyncio.sleep(fence.FENCE_TIMEOUT * _CLOCK_RATE_SLACK)
        if not await _fence_holds(engine, barrier):
            continue
        await _rescue_from_gc(engine)
        row, _ = await engine.metadata.read(identity.inspect)
        assert row
        final = await _survey(engine, row, replace(barrier, watermark=plan.marker.watermark))
        ends = {log_id: end for log_id, (_, end) in final.moves.items()}
        recorded = await _read_or_empty(engine, LOG_ENDS, dict[int, int])
        await checked_json.write_document(engine.objects, LOG_ENDS, recorded | ends)
        await map_bounded(final.unknown, lambda key: _set_aside(engine, key), 4)
        if await _fence_holds(engine, barrier):
            await _resume(engine, final, ends, barrier.watermark + 1)
            return final
    raise StoresNotPaired(
        f"a process that uses another database keeps overwriting {MARKER}: stop it, and run "
        "`lakestream recover` again"
    )


async def _raise_fence(engine: Engine, plan: Plan) -> Marker:
    """Puts the marker ahead of every database, this one included."""
    for _ in range(10 * _FENCE_ATTEMPTS):
        stored = await checked_json.find_document(engine.objects, MARKER)
        marker = marker_in(stored) or plan.marker
        # By the clock too: with the marker lost, the leaps of earlier recoveries are not known.
        highest = max(marker.watermark, plan.row.identity.watermark, plan.row.now)
        # Two recoveries at once must not take each other's fence for their own.
        barrier = replace(marker, watermark=highest + LEAP + secrets.randbelow(LEAP))
        if await checked_json.replace_document(engine.objects, MARKER, barrier, stored):
            return barrier
    raise StoreUnavailable(f"cannot write {MARKER}: it is refused each time")


async def _fence_holds(engine: Engine, barrier: Marker) -> bool:
    """Whether the marker is still ours: a writer that sets no condition may overwrite it."""
    marker = await read_marker(engine.objects)
    if marker and marker.watermark > barrier.watermark:
        raise StoresNotPaired("another `lakestream recover` has begun on this object store")
    return marker == barrier


async def _rescue_from_gc(engine: Engine) -> None:
    """Indexes copies of the objects that the original database's GC may still delete."""

    async def rescue(key: str) -> None:
        name = objects.new_name(await engine.metadata.read(dialect.now_ms))
        copy = f"{posixpath.dirname(key)}/{name}{posixpath.splitext(key)[1]}"
        if await _copy(engine, key, copy):
            await engine.metadata.write(sql.repoint, key, copy, watermark=False)

    named = await _read_or_empty(engine, DELETIONS, list[str])
    await map_bounded(await engine.metadata.read(sql.indexed, named), rescue, 4)


async def _survey(engine: Engine, row: ClusterRow, found: Marker | None) -> Plan:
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
    unindexed: Counter[int] = Counter()  # For each log, its records in unknown WAL objects,
    compacted: Counter[int] = Counter()  # and its highest end in unknown packs and Parquet.

    async def count(key: str) -> None:
        # One that is damaged was never uploaded whole, and so never committed.
        with contextlib.suppress(DamagedObject):
            for section in wal.sections(key, await engine.objects.get(key)):
                unindexed[section.log_id] += section.records

    async def find_end(key: str) -> None:
        with contextlib.suppress(DamagedObject):
            log_id, end = await parquet.read_log_and_end(engine.objects, key)
            compacted[log_id] = max(compacted[log_id], end)

    async def find_packed_ends(key: str) -> None:
        with contextlib.suppress(DamagedObject):
            for log_id, end in packs.log_ends(key, await engine.objects.get(key)).items():
                compacted[log_id] = max(compacted[log_id], end)

    flushed = [key for key in unknown if key.startswith("wal/") and not is_pack(key)]
    await map_bounded(flushed, count, 8)
    await map_bounded([key for key in unknown if key.endswith(".parquet")], find_end, 8)
    await map_bounded(filter(is_pack, unknown), find_packed_ends, 4)
    # Last, so that it covers any object that GC deleted before it could be read.
    recorded = await _read_or_empty(engine, LOG_ENDS, dict[int, int])
    moves = {}
    for log_id, log in (await engine.metadata.read(sql.load_logs)).items():
        end = max(log.end_offset, recorded.get(log_id, 0)) + unindexed[log_id]
        stream = catalog.by_log.get(log_id)
        inline = stream and TopicSettings.of(stream.config).profile is not Profile.STANDARD
        # A stream may have left the Standard profile after the backup. Its compacted objects show
        # that by ending beyond its WAL objects, but only until GC records a later end.
        if inline or compacted[log_id] > end or recorded.get(log_id, 0) > log.end_offset:
            end = max(end, compacted[log_id] + unindexed[log_id]) + INLINE_LEAP
        if end > log.end_offset:
            moves[log_id] = log.end_offset, end
    return Plan(row, found or Marker.of(row), moves, sorted(unknown), missing)


async def _resume(engine: Engine, plan: Plan, ends: dict[int, int], watermark: int) -> None:
    row, marker = plan.row, plan.marker
    version = max(row.catalog_version + LEAP, row.now)
    counters = {
        "watermark": watermark,
        "next_log_id": max(row.next_log_id, marker.next_log_id) + LEAP,
        "next_producer_id": max(row.next_producer_id, marker.next_producer_id) + LEAP,
        "catalog_version": version,
        "catalog_removal_version": version,
    }
    lost = [(damage.log_id, damage.start, damage.end) for damage in plan.missing]
    await engine.metadata.write(migrations.migrate, watermark=False)
    await _end_transactions(engine)
    await engine.metadata.write(sql.resume, counters, ends, lost, watermark=False)
    await engine.pairing.establish()
    await engine.pairing.advance()


async def _end_transactions(engine: Engine) -> None:
    """Aborts what the backup holds open, of which it may have only a part.

    The epochs issued since are unknown, so every transactional id is forgotten. A producer that
    outlived the restore is then refused, and is never told that a lost transaction was committed.
    """
    read, write = engine.metadata.read, engine.metadata.write
    while names := await read(transactional_ids.open_names, _PAGE, due=False):
        for name in names:
            await write(steps.abort_overdue, name, True, watermark=False)
    await write(steps.forget_all, watermark=False)


async def _read_or_empty(engine: Engine, key: str, kind: type[_T]) -> _T:
    try:
        return await checked_json.read_document(engine.objects, key, kind)
    except MissingObject:
        return kind()


async def _set_aside(engine: Engine, key: str) -> None:
    if await _copy(engine, key, f"{SET_ASIDE}/{key}"):
        await engine.unfenced_objects.delete([key])


async def _copy(engine: Engine, key: str, target: str) -> bool:
    """Copies an object. Returns False if the original database's GC has deleted it."""
    step = 16 * MIB
    with tempfile.SpooledTemporaryFile(step) as file:
        try:
            for position in range(0, await engine.objects.size(key), step):
                file.write(await engine.objects.get_range(key, position, step))
        except MissingObject:
            return False
        await engine.objects.put_file(target, file)
    return True
