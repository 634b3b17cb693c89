"""A zero-copy table follows its stream's index, and keeps what the topic lets go."""

import time
from unittest import mock

import pytest
from prometheus_client import REGISTRY

from lakestream.api.logs import PartitionRead
from lakestream.api.records import Record
from lakestream.api.units import MIB
from lakestream.metadata.schema import log_index
from lakestream.roles.compactor import preview_table
from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.tables.delivery.zero_copy import plan
from lakestream.tables.delivery.zero_copy.table import ZeroCopyTable
from lakestream.tables.sinks.iceberg.files import wait_on
from tests.support.lake import record
from tests.support.logs import records_of
from tests.support.scheduling import step_until_idle
from tests.support.transactions import EngineProducer
from tests.support.zero_copy import ONE_SNAPSHOT, open_lake

HOUR_MS = 3_600_000


def applied():
    labels = {"catalog": "lake", "outcome": "applied"}
    return REGISTRY.get_sample_value("lakestream_table_records_total", labels) or 0


async def test_the_table_is_the_files_that_serve_consumers(zero):
    sent = [
        Record(b'{ "id" : 1.50 }', b"k", (("h", b"1"), ("h", None)), 2000),
        Record(None, b"", (), 1000),
        Record(b"\xff\x00", None, (), 3000),
    ]
    await zero.declare_zero_copy(partitions=3)
    before = applied()
    await zero.produce(*sent, partition=2)
    await zero.deliver(Record(b"", None, (), 4000))

    headers = [{"name": "h", "value": b"1"}, {"name": "h", "value": None}]
    rows = [
        (0, 0, 4000, None, b"", []),
        (2, 0, 2000, b"k", b'{ "id" : 1.50 }', headers),
        (2, 1, 1000, b"", None, []),
        (2, 2, 3000, None, b"\xff\x00", []),
    ]
    assert await zero.query("FROM t ORDER BY 1, 2") == rows
    assert await zero.query('FROM t WHERE "partition" = 2 AND "timestamp" < 1500') == [rows[2]]
    table = await zero.table()
    found = table.scan().to_arrow().sort_by([("partition", "ascending"), ("offset", "ascending")])
    assert found.column_names == ["partition", "offset", "timestamp", "key", "value", "headers"]
    assert [tuple(row.values()) for row in found.to_pylist()] == rows
    assert table.scan("partition = 2 and offset > 1").to_arrow()["timestamp"].to_pylist() == [3000]
    assert len(table.scan("timestamp > 3000").plan_files()) == 1
    assert await zero.table_files() == await zero.indexed_files() == await zero.stored_files()

    [fetched] = await zero.engine.reader.fetch(
        [PartitionRead(zero.stream().log_ids[2], 0, MIB)], MIB
    )
    replayed = [
        (r.value, r.key, tuple(r.headers), r.timestamp) for r in records_of(fetched.batches)
    ]
    assert replayed == [(r.value, r.key, r.headers, r.timestamp) for r in sent]
    shown = await preview_table(zero.engine, zero.stream(), limit=2)
    assert [tuple(row.values()) for row in shown.to_pylist()] == [rows[0], rows[3]]
    status = await zero.status()
    assert (status.state, status.lag_seconds, status.message) == ("RUNNING", 0, "")
    assert status.last_commit_ms and applied() - before == 4


async def test_on_both_pairs_of_stores_it_outlasts_merges_trims_and_its_topic(stores, tmp_path):
    async with open_lake(stores, tmp_path) as zero:
        await zero.declare_zero_copy(table=ONE_SNAPSHOT)
        await zero.add(0, 1)
        await zero.add(2, 3)
        await zero.merge()
        await zero.upkeep()
        await zero.collect()
        assert len(await zero.stored_files()) == 1
        await zero.delete_records(4)
        await zero.add(4, 5, 6)
        await zero.drop()
        await zero.collect()
        assert await zero.ids() == [*range(7)]

        await zero.declare_zero_copy(table=ONE_SNAPSHOT)
        await zero.add(7)
        await zero.collect()
        assert await zero.ids() == [*range(8)]
        assert await zero.replayed() == [0]
        # The deleted topic's two files have become one.
        assert len(await zero.stored_files()) == len(await zero.pinned_files()) == 2
        assert await zero.damage() == []


async def test_a_merge_is_a_replacing_snapshot_and_expiry_releases_its_inputs(zero):
    await zero.declare_zero_copy()
    await zero.add(0, 1)
    await zero.add(2, 3)
    first, small = (await zero.table()).snapshots()[0].snapshot_id, await zero.table_files()
    await zero.merge()
    await zero.collect()
    assert await zero.ids() == [0, 1, 2, 3]  # It has yet to follow.

    await zero.upkeep()
    await zero.collect()
    [merged] = await zero.table_files()
    assert [merged] == await zero.indexed_files()
    assert await zero.operations() == ["append", "append", "replace"]
    assert await zero.ids(snapshot=first) == [0, 1]
    assert await zero.stored_files() == sorted([*small, merged])

    await zero.set_policy(zeroCopy=True, table={"retention": {"snapshotRetentionMs": 1}})
    await zero.upkeep()
    assert await zero.stored_files() == sorted([*small, merged])  # Only GC deletes.
    await zero.collect()
    assert await zero.stored_files() == [merged]
    assert await zero.ids() == await zero.replayed() == [0, 1, 2, 3]


async def test_a_merge_keeps_the_trimmed_rows_that_the_table_has(zero):
    await zero.declare_zero_copy(table=ONE_SNAPSHOT)
    await zero.add(*range(6))
    await zero.add(*range(6, 12))
    await zero.delete_records(5)
    await zero.merge()
    await zero.upkeep()
    await zero.collect()
    assert len(await zero.stored_files()) == 1
    assert await zero.ids() == [*range(12)]
    assert await zero.replayed() == [*range(5, 12)]


async def test_retention_waits_for_the_table_which_then_merges_what_was_trimmed(zero):
    await zero.declare_zero_copy(config={"retention.ms": "0"}, table=ONE_SNAPSHOT)
    for n in range(0, 8, 2):
        await zero.write_file(n, n + 1)
    await zero.collect()
    assert await zero.replayed() == [*range(8)]
    await zero.deliver()
    await zero.collect()
    assert await zero.replayed() == await zero.indexed_files() == []
    await zero.upkeep()
    await zero.collect()
    assert await zero.table_files() == await zero.stored_files()
    assert len(await zero.stored_files()) == 1
    assert await zero.ids() == [*range(8)]


async def test_no_merge_passes_the_tables_end(zero):
    await zero.declare_zero_copy()
    await zero.add(0, 1)
    for n in (2, 4):
        await zero.write_file(n, n + 1)
    await zero.merge()
    await zero.deliver()
    assert len(await zero.indexed_files()) == 2
    assert await zero.table_files() == await zero.indexed_files()
    assert await zero.operations() == ["append", "append"]
    assert await zero.ids() == [*range(6)]


async def test_a_merge_gives_way_when_the_table_takes_part_of_it_meanwhile(zero):
    await zero.declare_zero_copy()
    await zero.write_file(0, 1)
    await zero.write_file(2, 3)
    before, write = await zero.indexed_files(), Rewriter.write

    async def overtaken(*arguments):
        written, attempt = await write(*arguments), zero.materializer._attempt
        await attempt.run(zero.stream().id, await attempt.wait_for_journal(zero.stream()), 0, False)
        return written

    with mock.patch.object(Rewriter, "write", overtaken), mock.patch.object(plan, "MAX_FILES", 1):
        await zero.merge()
    assert await zero.ids() == [0, 1]
    await zero.collect()
    assert await zero.indexed_files() == await zero.stored_files() == before
    await zero.upkeep()
    await zero.merge()
    await zero.upkeep()
    assert await zero.operations() == ["append", "append", "replace"]
    assert await zero.ids() == [0, 1, 2, 3]


async def test_a_file_that_is_merged_away_and_deleted_just_before_the_commit_is_not_pinned(zero):
    await zero.declare_zero_copy()
    await zero.write_file(0, 1)
    await zero.write_file(2, 3)
    change = ZeroCopyTable.change_files

    def overtaken(table, *arguments):
        loop = table._catalog._loop
        wait_on(loop, zero.merge())
        wait_on(loop, zero.collect())
        return change(table, *arguments)

    with mock.patch.object(ZeroCopyTable, "change_files", overtaken):
        await zero.deliver()
    assert await zero.ids() == [0, 1, 2, 3]
    assert await zero.table_files() == await zero.stored_files()
    assert (await zero.status()).state == "RUNNING"


async def test_history_is_taken_without_its_deleted_records(zero, monkeypatch):
    monkeypatch.setattr(plan, "MAX_FILES", 2)
    await zero.declare_zero_copy(enabled=False)
    for n in range(0, 16, 4):
        await zero.write_file(*range(n, n + 4))
    await zero.delete_records(3)
    await zero.set_policy(zeroCopy=True, table=ONE_SNAPSHOT)
    await zero.deliver()
    assert await zero.ids() == [*range(3, 16)]
    assert (await zero.status()).missed == 0
    # Only the file that also has deleted records is copied, and no merge brings those back.
    await zero.merge()
    await zero.upkeep()
    assert len(set(await zero.table_files()) - set(await zero.indexed_files())) == 1
    assert len(await zero.table_files()) == 2
    assert await zero.ids() == await zero.replayed() == [*range(3, 16)]
    assert await zero.query('SELECT min("offset"), max("offset") FROM t') == [(3, 15)]


async def test_records_that_are_deleted_before_the_table_has_them_are_reported(zero):
    await zero.declare_zero_copy()
    await zero.add(0)
    await zero.write_file(1, 2, 3)
    await zero.delete_records(3)
    await zero.deliver()
    status = await zero.status()
    assert await zero.ids() == [0, 3]
    assert status.missed == 2 and "offsets 1 to 2 of partition 0 were deleted" in status.message


@pytest.mark.parametrize(
    ("start", "ids"),
    [
        ({"startPosition": "OFFSET", "startOffset": 1}, [1, 2, 3]),
        ({"startPosition": "LATEST"}, [3]),
    ],
)
async def test_a_start_position(zero, start, ids):
    await zero.declare_zero_copy(framework=start)
    await zero.add(0, 1, 2)
    await zero.add(3)
    assert await zero.ids() == ids


async def test_only_committed_records_are_rows(zero):
    await zero.declare_zero_copy()
    [log_id], producer = zero.stream().log_ids, EngineProducer(zero.engine)
    for n, commit in enumerate((False, True, False)):
        await producer.write(log_id, b'{"id": %d}' % n)
        await zero.add(n + 10)
        assert not {n, n + 10} & set(await zero.ids() or ())
        await producer.end(commit)
    await producer.write(log_id, b'{"id": 3}')
    await producer.end(False)
    await zero.deliver()
    await zero.merge()
    await zero.upkeep()
    assert await zero.ids() == [1, 10, 11, 12]
    assert await zero.table_files() == await zero.indexed_files()
    assert (await zero.bounds()).materialized == (await zero.bounds()).end
    assert (await zero.status()).missed == 0


async def test_expired_rows_leave_the_table_and_stay_in_the_topic(zero):
    now = int(time.time() * 1000)
    await zero.declare_zero_copy(
        table={"retention": {"rowRetentionMs": HOUR_MS, "maxSnapshots": 1}}
    )
    await zero.write_file(0, 1, at=now - 3 * HOUR_MS)
    await zero.produce(record({"id": 2}, at=now), record({"id": 3}, at=now - 2 * HOUR_MS))
    await zero.add(4)
    await zero.add(5, 6, 7)
    await zero.merge()
    await zero.upkeep()
    await zero.collect()
    assert await zero.ids() == [2, 4, 5, 6, 7]
    assert await zero.replayed() == [*range(8)]
    await zero.delete_records(8)
    await zero.collect()
    assert await zero.stored_files() == await zero.table_files()


async def test_records_that_wait_for_their_file_are_lag(zero):
    await zero.declare_zero_copy()
    await zero.add(0)
    await zero.produce({"id": 1})
    await step_until_idle(zero.engine, zero.materializer)
    with mock.patch("lakestream.metadata.dialect.now_ms", lambda _: int(time.time() + 600) * 1000):
        assert (await zero.status()).lag_seconds >= 590
        assert await zero.ids() == [0]
    await zero.deliver()
    assert (await zero.status()).lag_seconds == 0


async def test_a_commit_interval_holds_files_back(zero):
    await zero.declare_zero_copy(framework={"commit": {"interval": "1h"}})
    await zero.write_file(0)
    await zero.produce({"id": 1})
    waited = log_index.update().values(first_append_time=log_index.c.append_time - 2 * HOUR_MS)
    await zero.engine.metadata.write(lambda c: c.execute(waited), watermark=False)
    await step_until_idle(zero.engine, zero.materializer)
    await zero.add(2)
    assert await zero.ids() == [0]
    await zero.set_policy(zeroCopy=True)
    await zero.deliver()
    assert await zero.ids() == [0, 1, 2]
