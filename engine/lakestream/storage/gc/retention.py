"""Applies retention by age and size. Age counts from the append, not from a record's timestamp."""

import contextlib
from collections.abc import Iterable
from functools import partial

from lakestream.api.errors import NoSuchStream
from lakestream.api.safeguards import deletable_below, settings_in_force, waits_for_table
from lakestream.api.topics import TopicSettings
from lakestream.metadata import dialect
from lakestream.metadata.cluster.leases import Lease
from lakestream.metadata.log import index, trim
from lakestream.metadata.log import rows as logs
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.catalog_cache import CatalogCache
from lakestream.storage.read.loader import ReadUnit, units_of

_PAGE = 2000


def expired_until(units: Iterable[ReadUnit], size: int, settings: TopicSettings, now: int) -> int:
    """The offset below which the log has expired. At least `retention.bytes` of `size` stay."""
    offset = 0
    for unit in units:
        size -= unit.size
        too_old = 0 <= settings.retention_ms <= now - unit.append_time
        if not settings.delete or not (too_old or 0 <= settings.retention_bytes <= size):
            break
        offset = unit.end
    return offset


async def apply(metadata: MetadataStore, cache: CatalogCache, lease: Lease | None) -> None:
    """Trims every log and unindexes what lies below its start. Only a trim locks a log."""
    summaries = await metadata.read(index.summaries)
    rows = await metadata.read(logs.load)
    catalog = await cache.refresh()
    now = await metadata.read(dialect.now_ms)
    for log_id, (size, oldest, first_end) in summaries.items():
        stream, row = catalog.by_log.get(log_id), rows.get(log_id)
        if stream is None or row is None:
            continue
        settings = settings_in_force(stream)
        too_old = 0 <= settings.retention_ms <= now - oldest
        too_large = 0 <= settings.retention_bytes < size
        if (settings.delete and (too_old or too_large)) or first_end <= row.start_offset:
            with contextlib.suppress(NoSuchStream):
                await _trim_expired(metadata, cache, lease, row, now)


async def _trim_expired(
    metadata: MetadataStore, cache: CatalogCache, lease: Lease | None, row: logs.LogRow, now: int
) -> None:
    """A pass can be long, so each trim goes by the log's size and settings as they are then."""
    start = row.start_offset
    while entries := await metadata.read(index.between, row.id, limit=_PAGE):
        catalog = cache.current
        if (stream := catalog.by_log.get(row.id)) is None:
            return
        settings, for_table = settings_in_force(stream), waits_for_table(catalog, stream)
        size = sum(entry.size for entry in entries)
        if len(entries) == _PAGE:
            size += await metadata.read(index.size_from, row.id, entries[-1].end)
        expired = expired_until(units_of(entries), size, settings, now)
        expired = 0 if stream.expires_with_source else expired  # Then its mirror moves the start.
        expired = min(expired, deletable_below(catalog, stream, row.id, row.bounds))
        offset = min(max(expired, start), entries[-1].end)
        if offset <= start and offset < entries[0].end:
            return
        erase = partial(trim.trim, erase=True, for_table=for_table, lease=lease)
        start = await metadata.write(erase, row.id, offset, watermark=False)
        if start < entries[-1].end or len(entries) < _PAGE:
            return
