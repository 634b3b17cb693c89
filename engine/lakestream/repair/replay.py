"""Works out, from the journal alone, the rows that the database had at its last cut.

They are gathered in a temporary file, so memory is bounded, and the database is not touched until
the whole journal is known to be sound.
"""

import asyncio
import contextlib
import itertools
import sqlite3
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from lakestream.api.errors import DamagedObject, FormatTooNew, StoresNotPaired, StoreUnavailable
from lakestream.api.units import MIB
from lakestream.metadata import migrations
from lakestream.metadata.journal.tables import JOURNALLED, Page
from lakestream.objects.store import ObjectStore
from lakestream.runtime.tasks import stop
from lakestream.storage.formats import journal
from lakestream.storage.formats.journal import CHECKPOINTS, SEGMENTS, Header

Progress = Callable[[str, int, int], None]  # What is being done, how much is done, and of how much.

_PAGE_ROWS = 5000
_PAGE_BYTES = 4 * MIB
_READ_AHEAD = 8
_encode, _decode = msgspec.msgpack.encode, msgspec.msgpack.decode


class Contents(NamedTuple):
    """What the bucket has of a journal."""

    checkpoints: list[str]  # Newest first.
    last_cut: int  # The highest number that is known to have been shipped.

    @property
    def exists(self) -> bool:
        return bool(self.checkpoints or self.last_cut)


async def contents(objects: ObjectStore, at_least: int) -> Contents:
    checkpoints = await journal.listed(objects, CHECKPOINTS)
    segments = await journal.listed(objects, SEGMENTS)
    last = max([at_least, *checkpoints.values(), *segments.values()])
    return Contents(list(reversed(checkpoints)), last)


class Replay:
    """The rows of one checkpoint, and of the segments that have been applied to it."""

    def __init__(self, objects: ObjectStore, checkpoint: str, header: Header) -> None:
        self.checkpoint, self._whole_at = checkpoint, header.whole_at
        self.at = header  # Of the last cut that is applied.
        self.damage: DamagedObject | None = None  # What keeps the next from being applied.
        self._objects = objects
        self._shapes: dict[tuple[str, ...], int] = {}  # A release may add columns.
        self._file = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._file.close)
        self._file.execute("CREATE TABLE kept (name, key, shape, row, PRIMARY KEY (name, key))")

    @property
    def is_whole(self) -> bool:
        """Whether the rows are those of one moment."""
        return self.at.cut >= self._whole_at

    async def follow(self, last_cut: int, progress: Progress) -> None:
        """Applies the segments up to that one, or to the first damage."""
        first, last_cut, self.damage = self.at.cut, max(last_cut, self._whole_at), None
        keys = map(journal.segment_key, range(first + 1, last_cut + 1))
        try:
            async with contextlib.aclosing(_read_ahead(self._objects, keys)) as segments:
                async for key, header, rest in segments:
                    wanted = self.at.cluster_id, self.at.cut + 1, self.at.cut_id
                    if (header.cluster_id, header.cut, header.previous_id) != wanted:
                        raise DamagedObject(key, "does not follow the cut before it")
                    await self.apply(key, header, rest)
                    progress("Reading the journal", header.cut - first, last_cut - first)
        except DamagedObject as error:
            self.damage = error

    async def apply(self, key: str, header: Header, rest: memoryview) -> None:
        """Takes in all of the object's pages, or none."""
        if header.revision > migrations.NEWEST:
            raise FormatTooNew(f"a newer release wrote {key}: upgrade Lakestream")
        try:
            with self._file:
                async for page in journal.pages(self._objects, key, header, rest):
                    self._keep(page)
        except sqlite3.OperationalError as error:
            raise StoreUnavailable(
                f"cannot keep the journal in a temporary file: {error}"
            ) from None
        self.at = header

    def counts(self) -> Mapping[str, int]:
        """The number of rows of each table that has any."""
        return dict(self._file.execute("SELECT name, count(*) FROM kept GROUP BY name"))

    def cluster(self) -> dict[str, Any]:
        [page] = self.pages("cluster")
        return dict(zip(page.columns, page.rows[0], strict=True))

    def pages(self, name: str) -> Iterator[Page]:
        columns = list(self._shapes)
        kept = self._file.execute("SELECT shape, row FROM kept WHERE name = ? ORDER BY key", [name])
        for shape, alike in itertools.groupby(kept, key=lambda found: found[0]):
            rows, size = [], 0
            for _, row in alike:
                rows.append(_decode(row))
                size += len(row)
                if len(rows) == _PAGE_ROWS or size >= _PAGE_BYTES:
                    yield Page(name, columns[shape], rows)
                    rows, size = [], 0
            if rows:
                yield Page(name, columns[shape], rows)

    def _keep(self, page: Page) -> None:
        name, run = page.table, self._file.executemany
        shape = self._shapes.setdefault(tuple(page.columns), len(self._shapes))
        places = [page.columns.index(column) for column in JOURNALLED[name].key]
        rows = ((name, _key([row[i] for i in places]), shape, _encode(row)) for row in page.rows)
        run("INSERT OR REPLACE INTO kept VALUES (?, ?, ?, ?)", rows)
        run("DELETE FROM kept WHERE name = ? AND key = ?", ((name, _key(k)) for k in page.deleted))


async def replay(objects: ObjectStore, found: Contents, progress: Progress) -> Replay:
    """Gets as far as any checkpoint leads. Raises the first damage if none leads to a whole cut."""
    damage = []
    for key in found.checkpoints:
        try:
            progress("Reading a checkpoint", 0, 1)
            header, rest = await journal.read(objects, key)
            rows = Replay(objects, key, header)
            await rows.apply(key, header, rest)
        except DamagedObject as error:
            damage.append(error)
            continue
        await rows.follow(found.last_cut, progress)
        if rows.is_whole:
            return rows
        damage += filter(None, [rows.damage])
    raise damage[0] if damage else no_checkpoint()


def no_checkpoint() -> DamagedObject:
    return DamagedObject(f"{CHECKPOINTS}/*", "is missing")


def check_cluster(rows: Replay, cluster_id: str) -> None:
    if rows.at.cluster_id != cluster_id:
        raise StoresNotPaired(
            f"the journal belongs to cluster {rows.at.cluster_id}, not to {cluster_id}: correct "
            "the metadata URL or the storage URL"
        )


def _key(values: Sequence[Any]) -> bytes:
    """SQLite has numbers for booleans, and a cluster may have moved between the two databases."""
    return _encode([int(value) if isinstance(value, bool) else value for value in values])


async def _read_ahead(
    objects: ObjectStore, keys: Iterator[str]
) -> AsyncGenerator[tuple[str, Header, memoryview], None]:
    reading: deque[tuple[str, asyncio.Task[tuple[Header, memoryview]]]] = deque()
    try:
        while True:
            for key in itertools.islice(keys, _READ_AHEAD - len(reading)):
                reading.append((key, asyncio.create_task(journal.read(objects, key))))
            if not reading:
                return
            key, task = reading.popleft()
            yield key, *await task
    finally:
        await stop(*(task for _, task in reading))
