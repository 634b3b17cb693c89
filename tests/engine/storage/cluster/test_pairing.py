"""A process runs only on a database and an object store that belong together."""

import asyncio
import dataclasses
from functools import partial

import pytest

from lakestream.api import errors
from lakestream.metadata import migrations, schema
from lakestream.metadata.cluster import identity
from lakestream.repair.plan import plan_recovery
from lakestream.roles.compactor import compaction_of
from lakestream.roles.gc import collector_of
from lakestream.storage.cluster.pairing import MARKER
from tests.support.logs import append, keys_in, new_logs
from tests.support.recovery import opens, unpaired
from tests.support.stores import Stores


async def test_processes_that_start_together_make_one_cluster(stores):
    assert len(set(await asyncio.gather(*(opens(stores) for _ in range(4))))) == 1


async def test_stores_that_do_not_belong_together_are_refused(tmp_path):
    ours, theirs, empty = (Stores.embedded(tmp_path / name) for name in ("a", "b", "c"))
    for stores in (ours, theirs):
        async with stores.open() as engine:
            await append(engine, (await new_logs(engine))[0], b"x")
    for wrong, message in (
        (dataclasses.replace(ours, metadata=empty.metadata), "the database is empty"),
        (dataclasses.replace(ours, metadata=theirs.metadata), "belongs to cluster"),
        (dataclasses.replace(ours, storage=empty.storage), f"has no {MARKER}"),
    ):
        with pytest.raises(errors.StoresNotPaired, match=message):
            await opens(wrong)
        async with unpaired(wrong) as engine:
            if wrong.metadata == empty.metadata:
                assert (await plan_recovery(engine)).source.rows.counts()["logs"] == 1
            else:
                with pytest.raises(errors.StoresNotPaired):
                    await plan_recovery(engine)


async def test_a_running_process_stops_when_its_database_goes_back(engine):
    [log_id] = await new_logs(engine)
    await append(engine, log_id, b"x")
    await compaction_of(engine).run()
    await engine.pairing.advance()
    before = await keys_in(engine, "wal")
    await engine.metadata.write(
        lambda c: c.execute(schema.cluster.update().values(watermark=0)), watermark=False
    )
    with pytest.raises(errors.StoresNotPaired, match="lakestream recover"):
        await collector_of(engine).collect(0)
    with pytest.raises(errors.StoresNotPaired):
        await append(engine, log_id, b"y")
    assert isinstance(await engine.monitor.failure(), errors.StoresNotPaired)
    assert set(before) <= set(await keys_in(engine, "wal"))


async def test_a_newer_schema_is_used_and_a_newer_format_is_not(stores):
    async with stores.open() as engine:
        newer = f"UPDATE {migrations.VERSION_TABLE} SET version_num = '9999'"
        await engine.metadata.write(
            lambda connection: connection.exec_driver_sql(newer), watermark=False
        )
    async with stores.open() as engine:
        await append(engine, (await new_logs(engine))[0], b"x")
        await engine.metadata.write(partial(identity.advance, format=1), watermark=False)
        assert "upgrade Lakestream" in str(await engine.monitor.failure())
    with pytest.raises(errors.FormatTooNew, match="format 3"):
        await opens(stores)
