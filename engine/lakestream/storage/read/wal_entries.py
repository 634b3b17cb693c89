"""Reads the WAL and inline entries of many logs at once, with one request for each object."""

from collections import defaultdict
from collections.abc import Iterable

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import IndexEntry
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.read.loader import stamped


async def read_entries(
    objects: ObjectStore, entries: Iterable[IndexEntry]
) -> dict[tuple[int, int], memoryview | DamagedObject]:
    """Gives each entry's batches, or why they cannot be read, by its log id and end offset."""
    by_object: dict[str | None, list[IndexEntry]] = defaultdict(list)
    for entry in entries:
        by_object[entry.key].append(entry)
    found: dict[tuple[int, int], memoryview | DamagedObject] = {}

    async def read(key: str | None) -> None:
        inside, data, start = by_object[key], memoryview(b""), 0
        if key:
            start = min(entry.extents[0].position for entry in inside)
            end = max(entry.stored_size for entry in inside)
            try:
                data = await objects.get_range(key, start, end - start)
            except DamagedObject as error:
                found.update({(entry.log_id, entry.end): error for entry in inside})
                return
        for entry in inside:
            try:
                source = memoryview(entry.inline) if entry.inline else data
                found[entry.log_id, entry.end] = stamped(entry, source, start)
            except DamagedObject as error:
                found[entry.log_id, entry.end] = error

    await map_bounded(by_object, read, 8)
    return found
