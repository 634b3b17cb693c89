"""Single steps of the storage lifecycle, and a way to let time pass without waiting."""

from lakestream import MaterializationPolicy, StreamCatalog, TableCatalog
from lakestream.metadata.log import index
from lakestream.metadata.log import rows as logs
from lakestream.repair.verify import verify
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from tests.support.logs import STANDARD, keys_in

HOUR = 3_600_000


async def compact(engine):
    """Passes until one gets no further, since a pass may leave the newest records to the next."""
    before = None
    while (waiting := await engine.metadata.read(logs.waiting)) and waiting != before:
        await compaction_of(engine).run()
        before = waiting


async def age(engine, log_id, ms):
    """Moves everything that has happened to the log that far into the past."""

    def shift(connection):
        row = logs.lock(connection, [log_id])[log_id]
        entries = index.between(connection, log_id, inline=True)
        index.remove(connection, log_id, -1, row.end_offset)
        older = [
            entry._replace(
                first_append_time=entry.first_append_time - ms,
                append_time=entry.append_time - ms,
                groups=[g._replace(append_time=g.append_time - ms) for g in entry.groups],
            )
            for entry in entries
        ]
        index.add(connection, older)
        if row.tombstone_time:
            row = row._replace(tombstone_time=row.tombstone_time - ms)
            logs.save(connection, [row], "tombstone_time")

    await engine.metadata.write(shift, watermark=False)


async def objects_after_gc(engine):
    await collector_of(engine).collect(grace_period=0)
    return await keys_in(engine, "wal") + await keys_in(engine, "compacted")


async def damage(engine, *, deep=True):
    return [found async for found in verify(engine, deep=deep)]


async def offsets(log, start=0):
    return [record.offset async for record in log.records(start)]


async def open_log(engine, config=None, name="orders"):
    """The only log of a new stream, through the library. Its profile is as for `new_logs`."""
    catalog = StreamCatalog(engine)
    if not await catalog.namespace_exists("shop"):
        await catalog.create_namespace("shop")
    await catalog.create_stream(f"shop/{name}", config=STANDARD | (config or {}))
    return await catalog.open_log(f"shop/{name}")


async def give_table(engine):
    """Every stream now has a table, which holds nothing until the test says so."""
    catalog = StreamCatalog(engine)
    await catalog.register_table_catalog(TableCatalog("lake", "ICEBERG"))
    await catalog.set_cluster_default_materialization(MaterializationPolicy(catalog_ref="lake"))
