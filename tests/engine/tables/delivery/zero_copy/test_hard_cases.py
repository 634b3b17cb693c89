"""Records, histories and sizes that a zero-copy table must not lose, repeat or stall on."""

from unittest import mock

from lakestream.storage.compaction.rewrite import Rewriter
from lakestream.tables.delivery.zero_copy import loop
from tests.support.lake import record
from tests.support.zero_copy import ONE_SNAPSHOT


async def test_merges_go_on_around_a_file_that_only_the_table_still_has(zero):
    await zero.declare_zero_copy()
    for n, key in enumerate("abcb"):
        await zero.deliver(record({"id": n}, key=key))
    await zero.set_policy(enabled=False)
    await zero.update(config=zero.stream().config | {"cleanup.policy": "compact"})
    await zero.merge()
    assert await zero.replayed() == [0, 2, 3]
    assert len(await zero.indexed_files()) == 2
    with mock.patch.object(Rewriter, "write", side_effect=AssertionError("merged again")):
        await zero.merge()
    await zero.collect()
    assert await zero.ids() == [0, 1, 2, 3]


async def test_the_edges_of_many_partitions_are_written_over_several_commits(zero, monkeypatch):
    """An object that is not committed within minutes is given up, and all would begin again."""
    monkeypatch.setattr(loop, "_WRITTEN_FILES", 2)
    await zero.declare_zero_copy(partitions=5, enabled=False)
    for partition in range(5):
        await zero.write_file(-1, partition, partition=partition)
        await zero.delete_records(1, partition=partition)
    await zero.set_policy(zeroCopy=True)
    await zero.deliver()
    added = [each.summary["added-data-files"] for each in (await zero.table()).snapshots()]
    assert added == ["2", "2", "1"]
    assert await zero.ids() == [*range(5)]
    assert (await zero.status()).missed == 0


async def test_a_large_backlog_waits_for_its_file_without_attempts(zero, monkeypatch):
    monkeypatch.setattr("lakestream.tables.toolkit.settings._BATCH_SIZE", 2)
    await zero.declare_zero_copy()
    await zero.add(0)
    await zero.produce({"id": 1}, {"id": 2}, {"id": 3})
    attempt = zero.materializer._attempt
    attempt.interval = 3600
    await attempt.run(zero.stream().id, await attempt.wait_for_journal(zero.stream()), 0, False)
    await zero.materializer._follow()
    assert not zero.materializer._scheduled


async def test_the_table_of_a_deleted_topic_gives_its_files_back_by_a_rebuild(zero):
    await zero.declare_zero_copy()
    await zero.add(0, 1)
    await zero.drop()
    await zero.declare_zero_copy(rebuildToken="a", allowRowLoss="a", table=ONE_SNAPSHOT)
    await zero.deliver()
    await zero.upkeep()
    await zero.collect()
    assert await zero.ids() == await zero.stored_files() == []
