"""Checks the index and the pins against the objects. It is safe beside running roles."""

from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from lakestream.api.errors import DamagedObject, MissingObject
from lakestream.api.logs import IndexEntry, LogState, Tier
from lakestream.api.pins import Pin
from lakestream.api.policy import TableIdentifier
from lakestream.metadata.journal import position
from lakestream.metadata.log import index, pins
from lakestream.repair import replay, sql
from lakestream.runtime.tasks import map_bounded
from lakestream.storage.engine import Engine
from lakestream.storage.formats import journal, wal
from lakestream.storage.read.loader import stamped, units_of

_PAGE = 256


class Damage(NamedTuple):
    """A range of a log's offsets that cannot be read as the index says, and why."""

    log_id: int
    start: int
    end: int
    key: str | None
    cause: str

    def describe(self, log_name: str) -> str:
        place = f"object {self.key}" if self.key else "the index entry"
        return f"{log_name}, offsets {self.start} to {self.end - 1}: {place} {self.cause}"


async def verify(
    engine: Engine, *, deep: bool = False, progress: Callable[[int, int], None] = lambda *_: None
) -> AsyncIterator[Damage]:
    """Yields all damage. `deep` reads every byte; `progress` gets logs done and logs in all."""
    rows = await engine.metadata.read(sql.load_logs)
    checker = _Checker(engine, deep)
    for done, row in enumerate(rows.values(), 1):
        if row.state != LogState.PURGED:
            async for damage in checker.check_log(row):
                yield damage
        progress(done, len(rows))
    async for damage in checker.check_pins():
        yield damage


async def verify_journal(
    engine: Engine, *, deep: bool = False, progress: replay.Progress = lambda *_: None
) -> DamagedObject | None:
    """Finds what would stop a rebuild now. Without `deep`, it only lists the objects."""
    at = await engine.metadata.read(position.inspect)
    if not at.checkpoint_time:
        return None
    if deep:
        try:
            found = await replay.contents(engine.objects, at.cut)
            return (await replay.replay(engine.objects, found, progress)).damage
        except DamagedObject as error:
            return error
    segments = set((await journal.listed(engine.objects, journal.SEGMENTS)).values())
    if not (checkpoints := await journal.listed(engine.objects, journal.CHECKPOINTS)):
        return replay.no_checkpoint()
    needed = range(max(checkpoints.values()) + 1, at.cut + 1)
    return next((MissingObject(journal.segment_key(n)) for n in needed if n not in segments), None)


class _Checker:
    def __init__(self, engine: Engine, deep: bool) -> None:
        self._engine, self._deep = engine, deep
        self._sizes: dict[str, int] = {}  # Of the WAL objects seen, which logs share.

    async def check_log(self, row: sql.Log) -> AsyncIterator[Damage]:
        read, start = self._engine.metadata.read, row.start_offset
        while entries := await read(
            index.between, row.id, start, row.end_offset, _PAGE, inline=True
        ):
            # Pages share an entry, so that neighbours are always compared as of one moment.
            for before, entry in zip([None, *entries], entries, strict=False):
                if before and entry.start < before.end:
                    yield _damage(entry, f"overlaps the entry that ends at {before.end - 1}")
            last_page = len(entries) < _PAGE
            entries = entries if last_page else entries[:-1]
            for damage in filter(None, await map_bounded(entries, self._check, 4)):
                yield damage
            if last_page:
                break
            start = entries[-1].end
        last = await read(index.last, row.id)
        now = (await read(sql.load_logs, row.id)).get(row.id)
        if last and now and last.end > now.end_offset:
            yield _damage(last, f"lies beyond the log's end, {now.end_offset}")

    async def check_pins(self) -> AsyncIterator[Damage]:
        """Checks the objects that only zero-copy tables keep."""
        after = ""
        while page := await self._engine.metadata.read(pins.unindexed, after, _PAGE):
            for damage in filter(None, await map_bounded(page, self._check_pin, 4)):
                yield damage
            after = page[-1][1].key

    async def _check_pin(self, found: tuple[TableIdentifier, Pin]) -> Damage | None:
        table, pin = found
        try:
            await self._read(pin.entry)
        except DamagedObject as error:
            if await self._engine.metadata.read(pins.naming, [pin.key]):
                return pin_damage(table, pin, error.cause)
        return None

    async def _check(self, entry: IndexEntry) -> Damage | None:
        try:
            await self._read(entry)
        except DamagedObject as error:
            current = await self._engine.logs.entries(entry.log_id, entry.start, entry.end)
            if any(other.key == entry.key for other in current):
                return _damage(entry, error.cause)
        return None

    async def _read(self, entry: IndexEntry) -> None:
        objects, key = self._engine.objects, entry.key
        if key is None:
            stamped(entry, memoryview(entry.inline or b""))
            return
        seen = key in self._sizes
        size = self._sizes[key] if seen else await objects.size(key)
        if size < entry.stored_size:
            raise DamagedObject(key, f"is cut short: it has {size} of {entry.stored_size} bytes")
        if entry.tier is Tier.PARQUET:
            self._engine.loader.replay_cache.discard(key)
            async for _ in self._engine.loader.row_groups(units_of([entry]) if self._deep else ()):
                pass
            return
        if self._deep:
            start, end = entry.extents[0].position, entry.stored_size
            stamped(entry, await objects.get_range(key, start, end - start), start)
        self._sizes[key] = size
        if self._deep and not seen:
            wal.sections(key, await objects.get(key))


def pin_damage(table: TableIdentifier, pin: Pin, cause: str) -> Damage:
    return _damage(pin.entry, f"of the table {table.namespace}.{table.name} {cause}")


def _damage(entry: IndexEntry, cause: str) -> Damage:
    return Damage(entry.log_id, entry.start, entry.end, entry.key, cause)
