"""A lake whose topics have zero-copy tables, and ways to look at their files."""

import asyncio
import contextlib
import itertools
import time
from pathlib import Path
from unittest import mock

from pyiceberg.table import StaticTable

from lakestream.metadata import schema
from lakestream.metadata.log import trim
from lakestream.repair.verify import verify
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention, collector_of
from lakestream.tables import sql
from lakestream.tables.sinks.iceberg import sql as pointers
from tests.support import duck
from tests.support.lake import Lake, record
from tests.support.logs import STANDARD, keys_in, read_all
from tests.support.sinks import Harness

ONE_SNAPSHOT = {"retention": {"maxSnapshots": 1}}
NO_RETRY = {"commit": {"maxRetries": 0}}
# Two files make a merge, and two records a row group.
SMALL = {"merge_files": 2, "row_group_bytes": 64}


@contextlib.asynccontextmanager
async def open_lake(stores, folder, namespace=None, **options):
    async with (
        stores.open(**SMALL | options) as engine,
        ZeroCopyLake.open(engine, Harness("ICEBERG", {}, None, None, None), folder) as lake,
    ):
        lake.stores, lake.namespace = stores, namespace or lake.namespace
        yield lake


class ZeroCopyLake(Lake):
    """The value of record `n` is {"id": n}. DuckDB reads the tables."""

    async def declare_zero_copy(self, topic="orders", partitions=1, config=None, **policy):
        config = STANDARD | {"retention.ms": "-1"} | (config or {})
        await self.declare(topic, partitions, config=config, **{"zeroCopy": True, **policy})

    async def write_file(self, *ids, at=None, **where):
        """Makes one compacted object, and leaves the tables alone."""
        at = at or int(time.time() * 1000)
        await self.produce(*(record({"id": n}, at=at) for n in ids), **where)
        await self.compact()

    async def add(self, *ids, **where):
        await self.write_file(*ids, **where)
        await self.deliver()

    async def merge(self):
        await maintenance_of(self.engine).run()

    async def upkeep(self):
        """Gives every table an attempt, as if an hour had passed."""
        due = sql.materializations.update().values(due=0)
        await self.engine.metadata.write(lambda c: c.execute(due), watermark=False)
        await self.deliver()

    async def delete_records(self, offset, topic="orders", partition=0):
        log_id = self.stream(topic).log_ids[partition]
        await self.engine.metadata.write(
            lambda c: trim.trim(c, log_id, offset, erase=False), watermark=True
        )

    async def collect(self):
        """A whole pass of GC, with no grace period."""
        await apply_retention(self.engine)
        collector = collector_of(self.engine)
        await collector.find_orphans(-1)
        await collector.collect(0)

    async def location(self, table="orders"):
        pointer = await self.engine.metadata.read(pointers.find, self.namespace, table)
        return pointer and f"{self.stores.storage}/{pointer.metadata_key}"

    async def query(self, text, table="orders", snapshot=None):
        """`text` calls the table `t`."""
        travel = f", snapshot_from_id = {snapshot}" if snapshot else ""
        source = f"iceberg_scan({duck.literal(await self.location(table))}{travel})"
        if self.stores.environment and not hasattr(self, "_db"):
            self._db = duck.connect(s3=self.stores.environment)
        db = self._db if self.stores.environment else duck.shared()
        text = f"WITH t AS (FROM {source}) {text}"
        return await asyncio.to_thread(lambda: db.execute(text).fetchall())

    async def ids(self, table="orders", **options):
        if not await self.location(table):
            return None
        text = "SELECT CAST(decode(value) ->> 'id' AS int) AS id FROM t ORDER BY id"
        return [n for (n,) in await self.query(text, table, **options)]

    async def replayed(self, topic="orders", partition=0):
        """The offsets that a consumer gets."""
        found = await read_all(self.engine, self.stream(topic).log_ids[partition])
        return [offset for offset, _ in found]

    async def table(self, name="orders"):
        """As PyIceberg sees it, in a folder."""
        return StaticTable.from_metadata(await self.location(name))

    async def table_files(self, name="orders"):
        paths = (task.file.file_path for task in (await self.table(name)).scan().plan_files())
        return sorted(path.removeprefix(f"{self.stores.storage}/") for path in paths)

    async def operations(self, name="orders"):
        return [each.summary.operation.value for each in (await self.table(name)).snapshots()]

    async def indexed_files(self, topic="orders"):
        logs = [await self.engine.logs.entries(i) for i in self.stream(topic).log_ids]
        return sorted(entry.key for entries in logs for entry in entries if entry.groups)

    async def stored_files(self):
        """Every Parquet file in the store."""
        keys = [*await keys_in(self.engine, "compacted"), *await keys_in(self.engine, "tables")]
        return [key for key in keys if key.endswith(".parquet")]

    async def pinned_files(self):
        rows = await self.engine.metadata.read(lambda c: c.execute(schema.pins.select()).all())
        return sorted(row.object_key for row in rows)

    async def damage(self):
        return [each async for each in verify(self.engine, deep=True)]

    def path(self, key):
        return Path(self.stores.storage.removeprefix("file://")) / key


class Crash(Exception):
    pass


@contextlib.contextmanager
def dying(engine, chance):
    """The table's worker dies just after its nth write to either store. Yields its writes."""
    writes = []

    def mortal(real, is_ours):
        async def call(first, *arguments, **options):
            if not is_ours(first):
                return await real(first, *arguments, **options)
            if len(writes) > chance:
                raise Crash
            result = await real(first, *arguments, **options)
            writes.append(first)
            if len(writes) > chance:
                raise Crash
            return result

        return call

    def of_table(key):
        return (key if isinstance(key, str) else key[0]).startswith(("tables/", "compacted/"))

    def commits(act):
        return getattr(act, "__name__", "") in ("save", "create", "swap")

    names = ("put", "put_file", "delete")
    calls = {name: mortal(getattr(engine.objects, name), of_table) for name in names}
    with (
        mock.patch.multiple(engine.objects, **calls),
        mock.patch.object(engine.metadata, "write", mortal(engine.metadata.write, commits)),
        contextlib.suppress(Crash),
    ):
        yield writes


async def crash_in_upkeep(zero, step):
    """Crashes an attempt that appends, follows a merge, expires rows, merges and expires snapshots.

    It does so after every `step`th write, and gives the number of writes.
    """
    table = {"retention": {"maxSnapshots": 1, "rowRetentionMs": 3_600_000}}
    for chance in itertools.count(0, step):
        topic = f"crash_{chance}"
        await zero.declare_zero_copy(topic, 2, table=table, framework=NO_RETRY)
        for n in range(4):
            await zero.write_file(n, topic=topic, partition=n % 2)
        await zero.deliver()
        await zero.delete_records(2, topic)
        await zero.collect()
        await zero.merge()
        await zero.write_file(-1, topic=topic, partition=1, at=1)
        await zero.write_file(4, topic=topic, partition=1)
        with dying(zero.engine, chance) as writes:
            await zero.deliver()
        await zero.collect()
        assert [n for n in await zero.ids(topic) if 0 <= n < 4] == [0, 1, 2, 3], chance
        await zero.upkeep()
        await zero.drop(topic)
        await zero.collect()
        assert await zero.ids(topic) == [0, 1, 2, 3, 4], chance
        # Nothing is left behind, either.
        assert await zero.stored_files() == await zero.pinned_files(), chance
        if len(writes) <= chance:
            break
    return len(writes)
