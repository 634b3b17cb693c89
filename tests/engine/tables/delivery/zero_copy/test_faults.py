"""Crashes at each step of a zero-copy table's work, damaged files, and a lost database."""

import itertools
from unittest import mock

import pytest

from lakestream.storage.formats.checked_json import write_document
from lakestream.storage.gc.collector import DELETIONS
from tests.support.recovery import (
    SHORT_FENCE,
    backup,
    emptied,
    lose_journal,
    recovered,
    stop_shipping,
)
from tests.support.zero_copy import NO_RETRY, ONE_SNAPSHOT, crash_in_upkeep, dying, open_lake


@pytest.fixture(autouse=True)
def short_fence(monkeypatch):
    monkeypatch.setattr("lakestream.storage.cluster.fence.FENCE_TIMEOUT", SHORT_FENCE)


async def test_a_crash_after_each_write_of_the_first_commit(zero):
    for chance in itertools.count():
        topic = f"crash_{chance}"
        await zero.declare_zero_copy(topic, framework={"paused": True})
        await zero.write_file(0, 1, topic=topic)
        await zero.write_file(2, topic=topic)
        await zero.delete_records(1, topic)
        await zero.set_policy(topic, zeroCopy=True, framework=NO_RETRY)
        with dying(zero.engine, chance) as writes:
            await zero.deliver()
        await zero.collect()
        await zero.add(3, topic=topic)
        assert await zero.ids(topic) == [1, 2, 3], chance
        if len(writes) <= chance:
            break
    assert chance >= 10


async def test_a_crash_after_some_writes_of_an_attempt_that_does_everything(zero):
    """The ecosystem tests crash after every one."""
    assert await crash_in_upkeep(zero, step=5) >= 20


async def test_verify_names_the_table_whose_own_file_is_damaged(zero):
    await zero.declare_zero_copy()
    await zero.add(0, 1)
    await zero.drop()
    await zero.collect()
    [key] = await zero.stored_files()
    content = bytearray(zero.path(key).read_bytes())
    content[10] ^= 1
    zero.path(key).write_bytes(content)
    [damage] = await zero.damage()
    assert (damage.key, damage.start, damage.end) == (key, 0, 2)
    assert damage.cause.startswith(f"of the table {zero.namespace}.orders fails its checksum")


async def test_the_journal_restores_the_table_with_the_index(stores, postgres, tmp_path):
    async with open_lake(stores, tmp_path) as zero:
        await zero.declare_zero_copy(table=ONE_SNAPSHOT)
        await zero.add(0, 1)
        await zero.delete_records(2)
        await zero.collect()
        await zero.add(2, 3, 4, 5, 6)
        await zero.engine.metadata.shipped()
        stop_shipping(zero.engine)
        # Without a cut, nothing could be deleted.
        with mock.patch.object(zero.engine.objects, "delete", mock.AsyncMock()):
            await zero.add(7)
        assert await zero.ids() == [*range(8)]
    stores = emptied(stores, postgres)
    await recovered(stores)
    async with open_lake(stores, tmp_path, zero.namespace) as zero:
        assert await zero.ids() == [*range(7)]
        await zero.add(8)
        await zero.collect()
        assert await zero.ids() == [*range(9)]
        assert await zero.damage() == []


async def test_after_an_old_backup_the_table_has_the_files_that_are_left(embedded_stores, tmp_path):
    async with open_lake(embedded_stores, tmp_path) as zero:
        await zero.declare_zero_copy(partitions=3, table=ONE_SNAPSHOT)
        for partition in range(3):
            await zero.add(partition, partition=partition)
        await zero.delete_records(1, partition=0)
        await zero.delete_records(1, partition=1)
        await zero.collect()
        doomed, lost, _ = await zero.table_files()
        restored = backup(embedded_stores)
        for n in range(10, 17):  # The backup's metadata file is deleted.
            await zero.add(n, partition=2)
        await write_document(zero.engine.objects, DELETIONS, [doomed])
    zero.path(lost).unlink()
    await lose_journal(embedded_stores)
    report = "\n".join((await recovered(restored, skip_damage=True)).lines())
    assert f"{lost} of the table {zero.namespace}.orders is missing" in report
    zero.path(doomed).unlink()
    async with open_lake(restored, tmp_path, zero.namespace) as zero:
        await zero.deliver()
        await zero.collect()
        assert await zero.ids() == [0, 2]
        await zero.add(3, partition=2)
        assert await zero.ids() == [0, 2, 3]
        assert await zero.damage() == []
