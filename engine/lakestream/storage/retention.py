"""Retention by age and size. Age counts from the append, so an old timestamp expires nothing."""

import contextlib
from collections.abc import Iterable

from lakestream.api.catalog import Catalog
from lakestream.api.errors import InvalidArgument, NoSuchStream
from lakestream.api.policy import CatalogType
from lakestream.api.streams import Stream
from lakestream.api.topics import TopicSettings
from lakestream.metadata import dialect, index, logs, trims
from lakestream.storage.engine import Engine
from lakestream.storage.pieces import Piece, pieces_of

_PAGE = 2000


def waits_for_table(catalog: Catalog, stream: Stream) -> bool:
    """A table whose name cannot be resolved is still wanted."""
    try:
        resolution = catalog.resolve(stream)
    except InvalidArgument:
        return True
    return resolution is not None and resolution.catalog.type != CatalogType.NONE


def expired_until(pieces: Iterable[Piece], size: int, settings: TopicSettings, now: int) -> int:
    """The offset below which the log has expired. At least `retention.bytes` of `size` stay."""
    offset = 0
    for piece in pieces:
        size -= piece.size
        too_old = 0 <= settings.retention_ms <= now - piece.append_time
        if not settings.delete or not (too_old or 0 <= settings.retention_bytes <= size):
            break
        offset = piece.end
    return offset


async def apply_retention(engine: Engine) -> None:
    """Trims every log, and unindexes what lies below a marker. Only the trim takes a log's lock."""
    summaries = await engine.metadata.read(index.summaries)
    rows = await engine.metadata.read(logs.load)
    catalog = await engine.catalog.refresh()
    now = await engine.metadata.read(dialect.now_ms)
    for log_id, (size, oldest, first_end) in summaries.items():
        stream, row = catalog.by_log.get(log_id), rows.get(log_id)
        if stream is None or row is None:
            continue
        settings = TopicSettings.of(stream.config)
        exceeded = (
            0 <= settings.retention_ms <= now - oldest or 0 <= settings.retention_bytes < size
        )
        if not (settings.delete and exceeded) and first_end > row.start_offset:
            continue
        for_table = waits_for_table(catalog, stream)
        with contextlib.suppress(NoSuchStream):
            start = row.start_offset
            while entries := await engine.logs.entries(log_id, limit=_PAGE):
                expired = expired_until(pieces_of(entries), size, settings, now)
                if for_table:
                    expired = min(expired, row.materialized_offset)
                offset = min(max(expired, start), entries[-1].end)
                if offset <= start and offset < entries[0].end:
                    break
                start = await engine.metadata.write(
                    trims.trim, log_id, offset, erase=True, for_table=for_table
                )
                if start < entries[-1].end:
                    break
                size -= sum(entry.size for entry in entries)
