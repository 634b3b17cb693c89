import asyncio

import pytest
import sqlalchemy as sa

from lakestream.api.logs import Tier, Want
from lakestream.repair.verify import verify
from lakestream.storage.compaction.maintenance import tend
from lakestream.storage.compaction.wal_to_parquet import Compaction
from lakestream.storage.gc.collector import collect, find_orphans
from lakestream.storage.gc.retention import apply_retention
from tests.support.logs import append, keys_in, new_logs, read_all


@pytest.mark.parametrize("profile", ["Standard", "LowLatency"])
async def test_records_stay_the_same_through_every_tier(stores, profile):
    async with stores.open(flush_interval=0.01, row_group_bytes=4000) as engine:
        log_ids = await new_logs(engine, 2, {"lakestream.profile": profile})
        sent = []
        for round_ in range(9):
            values = [f"{round_}-{n}".encode() * 50 for n in range(30)]
            await asyncio.gather(*(append(engine, log_id, *values) for log_id in log_ids))
            sent += values
            fresh = (await engine.logs.entries(log_ids[0]))[-1]
            assert fresh.tier is (Tier.WAL if profile == "Standard" else Tier.INLINE)
            assert await read_all(engine, log_ids[0]) == list(enumerate(sent))
            await Compaction(engine).run()
        await tend(engine)
        await apply_retention(engine)
        await find_orphans(engine, 0)
        await collect(engine, 0)

        assert await keys_in(engine, "wal") == []
        assert len(await keys_in(engine, "compacted")) == 2
        assert [damage async for damage in verify(engine, deep=True)] == []
        for max_bytes in (1, 3000, 1 << 20):
            assert await read_all(engine, log_ids[1], 250, max_bytes) == list(enumerate(sent))[250:]
        table, following = await engine.reader.records(log_ids[0], 7, 200)
        assert (table["value"].to_pylist(), following) == (sent[7:200], 200)


async def test_a_waiting_reader_is_woken_by_another_process(stores):
    async with stores.open(flush_interval=0.01) as writing, stores.open() as reading:
        [log_id] = await new_logs(writing)
        assert not await reading.reader.wait({log_id: 0}, 0.01)
        waiting = asyncio.create_task(reading.reader.wait({log_id: 0}, 60))
        await append(writing, log_id, b"a")
        assert await waiting
        [fetched] = await reading.reader.fetch([Want(log_id, 0, 100)], 100)
        assert fetched.next_offset == 1


async def test_the_migrations_make_the_tables_that_the_code_expects(engine):
    import importlib
    import pkgutil

    from alembic.autogenerate import compare_metadata
    from alembic.migration import MigrationContext

    from lakestream import metadata
    from lakestream.metadata.migrations import VERSION_TABLE
    from lakestream.metadata.schema import SCHEMA

    for module in pkgutil.iter_modules(metadata.__path__, "lakestream.metadata."):
        importlib.import_module(module.name)

    def differences(connection: sa.Connection):
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        return compare_metadata(context, SCHEMA)

    assert await engine.metadata.read(differences) == []
