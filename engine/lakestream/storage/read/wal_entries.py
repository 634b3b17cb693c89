"""Reads the WAL and inline entries of many logs at once, with about one request for each object."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry
from lakestream.api.units import MIB
from lakestream.objects.store import ObjectStore
from lakestream.runtime.budget import Budget
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.read.loader import stamped

_REQUESTS = 32
_REQUEST_BYTES = 32 * MIB  # Of all requests under way.
_MAX_SKIPPED = 2 * MIB  # Reading past more than this costs more than another request.
_INLINE_AT_ONCE = 1000


async def read_entries(
    objects: ObjectStore, entries: Iterable[IndexEntry]
) -> dict[tuple[int, int], memoryview | DamagedObject]:
    """Gives each entry's batches, or why they cannot be read, by its log id and end offset."""
    by_object: dict[str, list[IndexEntry]] = defaultdict(list)
    found: dict[tuple[int, int], memoryview | DamagedObject] = {}
    budget = Budget(_REQUEST_BYTES)

    def take(entry: IndexEntry, data: memoryview, position: int = 0) -> None:
        try:
            found[entry.log_id, entry.end] = stamped(entry, data, position)
        except DamagedObject as error:
            found[entry.log_id, entry.end] = error

    async def read(near: list[IndexEntry]) -> None:
        key, start = near[0].key, near[0].extents[0].position
        length = max(entry.stored_size for entry in near) - start
        assert key
        async with budget.holding(length):
            try:
                data = await objects.get_range(key, start, length)
            except DamagedObject as error:
                found.update({(entry.log_id, entry.end): error for entry in near})
                return
            for entry in near:
                take(entry, data, start)

    for entry in entries:
        if entry.key:
            by_object[entry.key].append(entry)
        else:
            take(entry, memoryview(entry.inline or b""))
            if len(found) % _INLINE_AT_ONCE == 0:
                await asyncio.sleep(0)
    requests = [near for inside in by_object.values() for near in _near_each_other(inside)]
    await map_bounded(requests, read, min(len(requests), _REQUESTS))
    return found


def _near_each_other(inside: list[IndexEntry]) -> Iterator[list[IndexEntry]]:
    near: list[IndexEntry] = []
    for entry in sorted(inside, key=lambda entry: entry.extents[0].position):
        if near and entry.extents[0].position - near[-1].stored_size > _MAX_SKIPPED:
            yield near
            near = []
        near.append(entry)
    yield near
