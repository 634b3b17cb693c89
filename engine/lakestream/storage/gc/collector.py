"""Deletes the objects that no index row or pin names. It lists only `wal/` and `compacted/`.

It deletes only what the journal shows as tombstoned, so a rebuilt database needs none of it.

Before it deletes, it checks the pairing against the object store and records every log's end there:
a restored database then stops it, and a recovery knows the offsets that the deleted objects held.
It also names there what it will delete, and only then looks for a recovery's fence. So either it
sees the fence, or the recovery sees the names, however long the deletion is then held up.
"""

import contextlib
from dataclasses import dataclass

from prometheus_client import Counter

from lakestream.api.errors import DamagedObject, LeaseLost
from lakestream.metadata import dialect
from lakestream.metadata.log import expiry, objects
from lakestream.metadata.log import rows as logs
from lakestream.metadata.log.objects import ObjectState as State
from lakestream.metadata.store import MetadataStore
from lakestream.objects.store import ObjectStore
from lakestream.storage.cluster.pairing import DATA_FOLDERS, Pairing
from lakestream.storage.formats.checked_json import decode_document, find_document, replace_document

LOG_ENDS = "log-ends.json"
DELETIONS = "deletions.json"
_PAGE = 20_000

DELETED = Counter("lakestream_gc_deleted_objects_total", "Objects that GC deleted.")


@dataclass
class Collector:
    """Deletes the objects that nothing points to, and the rows that are no longer needed."""

    metadata: MetadataStore
    objects: ObjectStore
    pairing: Pairing

    async def collect(
        self, grace_period: float, producer_lifetime_ms: int = expiry.PRODUCER_LIFETIME_MS
    ) -> int:
        """Deletes what nothing has pointed to for `grace_period` seconds, and counts it."""
        # Every scan is a read, and every write goes by key, so appends never wait for a scan.
        read, write = self.metadata.read, self.metadata.write
        grace_ms = int(grace_period * 1000)
        while log_ids := await read(expiry.purged_logs):
            await write(expiry.erase_logs, log_ids, watermark=False)
        if log_ids := await read(expiry.logs_with_idle_producers, producer_lifetime_ms):
            await write(expiry.expire_producers, log_ids, producer_lifetime_ms, watermark=False)
        await write(expiry.forget_dead_processes, watermark=False)
        while keys := await read(objects.unreferenced, _PAGE):
            await write(objects.move, keys, State.PUBLISHED, State.UNREFERENCED, watermark=False)
        while keys := await read(objects.in_state, _PAGE, State.UNREFERENCED, grace_ms):
            await write(objects.move, keys, State.UNREFERENCED, State.TOMBSTONED, watermark=False)
        while keys := await read(objects.in_state, _PAGE, State.DELETED, objects.TOMBSTONE_MS):
            await write(objects.move, keys, State.DELETED, None, watermark=False)
        deleted = 0
        while keys := await read(objects.in_state, _PAGE, State.TOMBSTONED, 0):
            await self.metadata.shipped()
            await self._announce(keys)
            await self.objects.delete(keys)
            await write(objects.move, keys, State.TOMBSTONED, State.DELETED, watermark=False)
            DELETED.inc(len(keys))
            deleted += len(keys)
            if len(keys) < _PAGE:
                break
        return deleted

    async def find_orphans(self, older_than: float) -> None:
        """Marks for `collect` the objects that are still unpublished after that many seconds."""
        limit = await self.metadata.read(dialect.now_ms) - older_than * 1000
        for folder in DATA_FOLDERS:
            async for page in self.objects.list(folder):
                old = [key for key, _ in page if (objects.time_of(key) or limit + 1) <= limit]
                if orphans := await self.metadata.read(objects.unpublished, old):
                    await self.pairing.advance()
                    await self.metadata.write(objects.tombstone_orphans, orphans, watermark=False)

    async def _announce(self, keys: list[str]) -> None:
        """Records the log ends and the keys in the object store, and then checks the fence."""
        store, read = self.objects, self.metadata.read
        seen = {name: await find_document(store, name) for name in (LOG_ENDS, DELETIONS)}
        await self.pairing.advance()
        named = set(keys)
        if earlier := seen[DELETIONS]:
            with contextlib.suppress(DamagedObject):
                # The process that named them may yet wake.
                earlier_keys = decode_document(DELETIONS, earlier.data, list[str])
                named |= await read(objects.tombstoned, earlier_keys)
        rows = (await read(logs.load)).values()
        ends = {row.id: row.end_offset for row in rows if row.end_offset}
        for name, body in ((LOG_ENDS, ends), (DELETIONS, sorted(named))):
            if not await replace_document(store, name, body, seen[name]):
                raise LeaseLost(f"another process has written {name}")
        await self.pairing.check_marker()
