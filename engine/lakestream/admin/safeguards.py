"""Ends the holds and deferrals of `api.safeguards` once they have served."""

from collections.abc import Mapping

from msgspec.structs import replace
from prometheus_client import Gauge

from lakestream.api.catalog import Catalog, Draft
from lakestream.api.safeguards import awaited_tables
from lakestream.api.streams import Stream, TableHold
from lakestream.metadata import dialect
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.tables import sql as table_rows
from lakestream.tables.state import Progress

HELD = Gauge(
    "lakestream_held_tables",
    "Tables whose policy is gone, and for which retention keeps records that they lack.",
)


async def publish_grace_period(cache: CatalogCache, seconds: float) -> None:
    """Stores GC's grace period in the catalog, where the other roles read it to defer edits."""
    period = round(seconds * 1000)
    if (await cache.refresh()).settings.grace_period_ms != period:
        await cache.edit(
            lambda draft: draft.set_settings(replace(draft.settings, grace_period_ms=period))
        )


async def release_safeguards(metadata: MetadataStore, cache: CatalogCache) -> None:
    """Removes what has run out, and the holds of tables that are being written again."""
    catalog = await cache.refresh()
    guarded = [stream for stream in catalog.streams.values() if stream.holds or stream.deferred]
    if not guarded:
        HELD.set(0)
        return
    read = metadata.read
    progress = await read(
        table_rows.progress_of, [key for s in guarded for key in _keys(catalog, s)]
    )
    now_ms = await read(dialect.now_ms)

    def edit(draft: Draft) -> None:
        for stream in guarded:
            if draft.by_id.get(stream.id) == stream:
                resumed = _resumed(draft, stream, progress)
                holds = [h for h in stream.holds if now_ms < h.until_ms and h.table not in resumed]
                waits = stream.deferred and now_ms < stream.deferred.until_ms
                deferred = stream.deferred if waits else None
                draft.update_stream(stream, holds=tuple(holds), deferred=deferred)

    await cache.edit(edit)
    held = [stream for stream in cache.current.streams.values() if stream.holds]
    rows = await read(logs.load, [log_id for stream in held for log_id in stream.log_ids])
    ends = {log_id: row.end_offset for log_id, row in rows.items()}
    HELD.set(sum(offsets_behind(hold, each, ends) > 0 for each in held for hold in each.holds))


def offsets_behind(hold: TableHold, stream: Stream, ends: dict[int, int]) -> int:
    """Counts the offsets that the held table lacks. `ends` is by log id."""
    return sum(ends.get(log_id, 0) for log_id in stream.log_ids) - sum(hold.offsets)


def _keys(catalog: Catalog, stream: Stream) -> list[str]:
    return [table.key for table in awaited_tables(catalog, stream) or ()]


def _resumed(catalog: Catalog, stream: Stream, progress: Mapping[str, Progress]) -> set[str]:
    """Names the wanted tables for which retention waits by itself."""
    # Until a compactor has gone back to a table, the logs' materialized offsets are another's.
    return {
        table.full_name
        for key, _, _, table in awaited_tables(catalog, stream) or ()
        if key not in progress or progress[key].table == table.full_name
    }
