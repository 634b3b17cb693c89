"""Garbage collection. It goes by references, and lists only `wal/` and `compacted/`.

Before it deletes, it checks the pairing against the object store and records every log's end there:
a restored database then stops it, and a recovery knows the offsets that the deleted objects held.
"""

from prometheus_client import Counter

from lakestream.metadata import dialect, expiry, logs, objects
from lakestream.storage.documents import write_document
from lakestream.storage.engine import Engine
from lakestream.storage.pairing import DATA_FOLDERS

LOG_ENDS = "log-ends.json"
_PAGE = 20_000

DELETED = Counter("lakestream_gc_deleted_objects_total", "Objects that GC deleted.")


async def collect(
    engine: Engine, grace_period: float, producer_lifetime_ms: int = expiry.PRODUCER_LIFETIME_MS
) -> int:
    """Deletes what nothing has pointed to for `grace_period` seconds, and gives their number."""
    while await engine.metadata.write(expiry.purge_logs):
        pass
    await engine.metadata.write(expiry.expire_rows, producer_lifetime_ms)
    await engine.metadata.write(objects.tombstone_unreferenced, int(grace_period * 1000))
    deleted = 0
    while keys := await engine.metadata.read(objects.tombstoned, _PAGE):
        await engine.pairing.advance()
        rows = await engine.metadata.read(logs.load)
        ends = {row.id: row.end_offset for row in rows.values() if row.end_offset}
        await write_document(engine.objects, LOG_ENDS, ends)
        await engine.objects.delete(keys)
        await engine.metadata.write(objects.mark_deleted, keys)
        DELETED.inc(len(keys))
        deleted += len(keys)
    return deleted


async def find_orphans(engine: Engine, older_than: float) -> None:
    """Tombstones the objects of that many seconds that were never published, for `collect`."""
    limit = await engine.metadata.read(dialect.now_ms) - older_than * 1000
    for folder in DATA_FOLDERS:
        async for page in engine.objects.list(folder):
            old = [key for key, _ in page if (objects.time_of(key) or limit + 1) <= limit]
            if orphans := await engine.metadata.read(objects.unpublished, old):
                await engine.pairing.advance()
                await engine.metadata.write(objects.tombstone_orphans, orphans)
