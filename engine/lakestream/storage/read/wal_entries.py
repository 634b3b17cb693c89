"""Reads the WAL and inline entries of many logs at once, with about one request for each object."""

import asyncio
from collections.abc import Iterable

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import Extent, IndexEntry
from lakestream.api.units import MIB
from lakestream.objects.store import ObjectStore
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.read.loader import stamped
from lakestream.storage.read.spans import Span, coalesce

_REQUESTS = 32
_REQUEST_BYTES = 32 * MIB  # Of all requests under way.
_MAX_SKIPPED = 2 * MIB  # Reading past more than this costs more than another request.
_INLINE_AT_ONCE = 1000


async def read_entries(
    objects: ObjectStore, entries: Iterable[IndexEntry]
) -> dict[tuple[int, int], memoryview | DamagedObject]:
    """Gives each entry's batches, or why they cannot be read, by its log id and end offset."""
    stored: list[tuple[str, Extent, IndexEntry]] = []
    found: dict[tuple[int, int], memoryview | DamagedObject] = {}
    budget = Budget(_REQUEST_BYTES)

    def take(entry: IndexEntry, data: memoryview, position: int = 0) -> None:
        try:
            found[entry.log_id, entry.end] = stamped(entry, data, position)
        except DamagedObject as error:
            found[entry.log_id, entry.end] = error

    async def read(span: Span[IndexEntry]) -> None:
        async with budget.holding(span.length):
            try:
                data = await objects.get_range(span.key, span.position, span.length)
            except DamagedObject as error:
                found.update({(entry.log_id, entry.end): error for entry in span.items})
                return
            for entry in span.items:
                take(entry, data, span.position)

    for entry in entries:
        if entry.key:
            start = entry.extents[0].position
            stored.append((entry.key, Extent(start, entry.stored_size - start), entry))
        else:
            take(entry, memoryview(entry.inline or b""))
            if len(found) % _INLINE_AT_ONCE == 0:
                await asyncio.sleep(0)
    requests = coalesce(stored, _MAX_SKIPPED, _REQUEST_BYTES)
    await map_bounded(requests, read, min(len(requests), _REQUESTS))
    return found
