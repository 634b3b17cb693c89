import asyncio
from contextlib import aclosing

import pytest
from confluent_kafka import TopicPartition
from msgspec.structs import replace

import lakestream
from lakestream.admin.redrives import ask_for_redrive
from lakestream.api.logs import Tier
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.registry.connect import open_registry
from lakestream.repair.verify import verify
from lakestream.roles.admin import status_reader_of
from lakestream.roles.compactor import list_dead_letters, materializer_of, preview_table
from tests.compatibility import stored
from tests.support.clients import consume, produce
from tests.support.logs import queue
from tests.support.scheduling import step_until_idle
from tests.support.waiting import until


async def assert_whole(stores):
    async with stores.open() as engine:
        stream = engine.catalog.current.topics["orders"]
        tiers = [entry.tier for entry in await engine.logs.entries(stream.log_ids[0])]
        assert list(dict.fromkeys(tiers)) == [Tier.PARQUET, Tier.WAL, Tier.INLINE]
        assert [damage async for damage in verify(engine, deep=True)] == []
        assert (await queue(engine, stream.log_ids[0], stored.IDEMPOTENT)).offset == 3
    async with lakestream.open(metadata=stores.metadata, storage=stores.storage) as catalog:
        log = await catalog.open_log(stream.full_name)
        records = [record async for record in log.records()]
        assert [record.value for record in records] == stored.VALUES
        assert [list(record.headers) for record in records[:4]] == [stored.HEADERS] * 4
        assert [record.offset async for record in await log.open_cursor("audit")] == [3, 4]


@pytest.mark.parametrize("database", stored.DATABASES)
@pytest.mark.parametrize("number", [1])
def test_a_stored_cluster_opens_whole_and_goes_on(number, database, postgres, minio, tmp_path):
    folder = stored.HERE / f"format-{number}"
    with stored.restored(folder, database, postgres, minio, tmp_path) as stores:
        asyncio.run(assert_whole(stores))
        with stored.running(folder, stores, tmp_path) as shell, stored.group(shell) as consumer:
            assert consumer.committed([TopicPartition("orders", 0)], 60)[0].offset == 2
            produce(shell.bootstrap, "orders", [b'{"id": 5}'])
            assert consume(shell.bootstrap, "orders", 6, offsets={0: 0}) == [
                *stored.VALUES,
                b'{"id": 5}',
            ]
            until(lambda: stored.table_ids(shell, stores) == ([0, 2, 3, 4, 5], [b"not JSON"]))


async def test_the_release_s_dead_letter_is_redriven(minio, tmp_path):
    with stored.restored(stored.HERE / "format-1", "sqlite", None, minio, tmp_path) as stores:
        async with (
            stores.open() as engine,
            open_registry(engine.metadata) as registry,
            aclosing(materializer_of(engine, registry, interval=1)) as tables,
        ):
            await step_until_idle(engine, tables)
            stream, raw = engine.catalog.current.topics["orders"], StreamSchema(SchemaType.NONE)
            await engine.catalog.edit(lambda draft: draft.update_stream(stream, schema=raw))
            await ask_for_redrive(engine.catalog, "orders")
            await step_until_idle(engine, tables)
            rows = (await preview_table(engine, stream)).sort_by("__offset")
            left = await list_dead_letters(engine, stream, engine.catalog.current.resolve(stream))
    assert rows["payload"].to_pylist() == [None, b"not JSON", None, None, None]
    assert left.records == 0


async def test_the_release_s_table_goes_on_as_an_additional_one(minio, tmp_path):
    with stored.restored(stored.HERE / "format-1", "sqlite", None, minio, tmp_path) as stores:
        async with (
            stores.open() as engine,
            open_registry(engine.metadata) as registry,
            aclosing(materializer_of(engine, registry, interval=1)) as tables,
        ):
            stream = engine.catalog.current.topics["orders"]
            old = engine.catalog.current.resolve(stream).policy
            new = replace(old, table_identifier=replace(old.table_identifier, name="again"))
            await engine.catalog.edit(
                lambda draft: draft.update_stream(stream, policy=new, additional={"old": old})
            )
            await step_until_idle(engine, tables)
            stream = engine.catalog.current.topics["orders"]
            rows = [await preview_table(engine, stream, name=name) for name in ("old", "again")]
            (summary,) = (await status_reader_of(engine).overview()).streams
    assert [sorted(each["id"].to_pylist()) for each in rows] == [[0, 2, 3, 4]] * 2
    assert (summary.additional["old"].state, summary.additional["old"].dead_letters) == (
        "RUNNING",
        1,
    )
