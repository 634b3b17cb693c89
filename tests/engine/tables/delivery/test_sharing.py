"""Tables in step share a read and a decoding, and get the rows that each would get alone."""

import asyncio
from unittest import mock

from lakestream.schemas.decoder import StreamDecoder
from lakestream.storage.read.scan import LogScanner
from lakestream.tables.delivery.commit_loop import CommitLoop
from tests.support import duck
from tests.support.harnesses.iceberg import metadata_location
from tests.support.lake import UPSERT
from tests.support.reassembly import assert_restored, some_commits


async def in_step(lake, tables):
    """Has that many tables read together, and decode by name. Counts the reads and decodings."""
    prepare, everyone, met = CommitLoop._prepare, asyncio.Barrier(tables), set()

    async def together(loop, *args, **keywords):
        if (name := loop.tracker.declared.policy_name) not in met:
            met.add(name)
            await everyone.wait()
            while name != min(met - done):
                await asyncio.sleep(0.001)
        try:
            return await prepare(loop, *args, **keywords)
        finally:
            done.add(name)

    def counted(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    done = set()
    await lake.engine.catalog.refresh()
    with (
        counted(LogScanner, "scan") as reads,
        counted(StreamDecoder, "values") as decodings,
        mock.patch.object(CommitLoop, "_prepare", together),
        mock.patch.object(lake.materializer._attempt, "interval", 0),
    ):
        await lake.materializer.step()
        await asyncio.gather(*lake.materializer._tasks)
    assert not lake.materializer._attempt._shared._blocks
    return reads.call_count, decodings.call_count


async def test_current_rows_a_history_and_a_selection_share_their_work(iceberg):
    await iceberg.declare(partitions=2, **UPSERT)
    await iceberg.add_table("history")
    await iceberg.add_table("paid", transform={"filter": "kind = 'paid'", "drop": ["card"]})
    for v in 0, 2:
        await iceberg.produce({"id": 1, "v": v, "kind": "paid", "card": "4111"}, partition=1)
        await iceberg.produce({"id": 1, "v": v + 1, "kind": "sent", "by": {"ship": True}})
        assert await in_step(iceberg, 3) == (1, 1)
    assert await iceberg.by_id() == {1: 3}
    assert await iceberg.column("v", table="history") == [1, 3, 0, 2]
    assert await iceberg.column("v", table="paid") == [0, 2]
    assert "card" not in (await iceberg.rows("paid"))[0]


async def test_avro_is_decoded_once_for_tables_with_other_columns(iceberg):
    write = await iceberg.avro(("id", "long"), ("card", "string"))
    await iceberg.declare(schema="REGISTRY", transform={"drop": ["card"]})
    await iceberg.add_table("whole")
    for id_ in 1, 2:
        await iceberg.produce(write(id=id_, card="4111"))
        assert await in_step(iceberg, 2) == (1, 1)
    assert await iceberg.column("id", "card", table="whole") == [(1, "4111"), (2, "4111")]
    assert "card" not in (await iceberg.rows())[0]


async def test_each_table_keeps_its_own_types_names_and_rules(iceberg):
    await iceberg.declare()
    await iceberg.deliver({"v": 1, "Name": "first", "only": True})
    later = {"startPosition": "OFFSET", "startOffset": 1}
    await iceberg.add_table("late", framework=later)
    await iceberg.add_table("strict", framework=later, evolution={"rescue": False})
    await iceberg.deliver({"v": "text", "name": "second"})

    await iceberg.produce({"v": "more", "only": None})
    await in_step(iceberg, 3)
    await iceberg.produce({"v": 4})
    await in_step(iceberg, 3)
    await iceberg.produce({"name": "fifth"})
    await in_step(iceberg, 3)
    await iceberg.produce({"only": None, "new": 6})
    assert await in_step(iceberg, 3) == (1, 1)

    assert await iceberg.column("v") == [1, None, None, 4, None, None]
    assert (await iceberg.column("name__2"))[4] == "fifth"
    assert await iceberg.column("v", "name", "__rescued", table="late") == [
        ("text", "second", None),
        ("more", None, None),
        ("4", None, '{"v":4}'),
        (None, "fifth", None),
        (None, None, None),
    ]
    assert "only" not in (await iceberg.rows("late"))[0]
    assert await iceberg.letters("__offset", table="strict") == [3]


async def test_any_records_come_back_from_tables_that_began_apart(iceberg, embedded_stores):
    for number, (first, *commits) in enumerate(some_commits()):
        topic = f"t{number}"
        await iceberg.declare(topic)
        await iceberg.deliver(*(text.encode() for text in first), topic=topic)
        later = {"startPosition": "OFFSET", "startOffset": len(first)}
        await iceberg.add_table(f"{topic}_late", topic, framework=later)
        for texts in [*commits, first]:
            await iceberg.produce(*(text.encode() for text in texts), topic=topic)
            await in_step(iceberg, 2)
        rest = [text for texts in [*commits, first] for text in texts]
        for name, texts in {topic: first + rest, f"{topic}_late": rest}.items():
            scan = duck.iceberg_scan(metadata_location(embedded_stores, iceberg.namespace, name))
            rows = duck.shared().sql(f"FROM {scan} ORDER BY __offset").to_arrow_table()
            assert_restored(texts, rows)
        await iceberg.drop(topic)
