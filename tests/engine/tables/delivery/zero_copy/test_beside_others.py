"""A zero-copy table beside other tables of its stream."""

import pytest

from tests.support.zero_copy import ONE_SNAPSHOT


@pytest.mark.parametrize(("raw", "typed"), [("orders", "other"), ("other", "orders")])
async def test_a_typed_table_stands_beside_it(zero, raw, typed):
    await zero.declare_zero_copy(zeroCopy=raw == "orders", config={"retention.ms": "0"})
    await zero.add_table("other", zeroCopy=raw == "other")
    await zero.add(0, 1)
    await zero.collect()
    await zero.add(2)
    assert await zero.replayed() == [2]
    assert await zero.ids(raw) == [0, 1, 2]
    assert await zero.query("SELECT id FROM t ORDER BY id", typed) == [(0,), (1,), (2,)]


async def test_two_zero_copy_tables_share_files_and_keep_them_each_for_itself(zero):
    await zero.declare_zero_copy(table=ONE_SNAPSHOT)
    await zero.add_table("other", zeroCopy=True, table=ONE_SNAPSHOT)
    await zero.add(0, 1)
    await zero.add(2, 3)
    await zero.add_table("other", zeroCopy=True, table=ONE_SNAPSHOT, framework={"paused": True})
    await zero.add(4, 5)
    await zero.merge()
    await zero.upkeep()
    await zero.collect()
    assert await zero.ids() == [*range(6)]
    assert await zero.ids("other") == [*range(4)]

    await zero.add_table("other", zeroCopy=True, table=ONE_SNAPSHOT)
    await zero.deliver()
    await zero.collect()
    assert await zero.ids("other") == [*range(6)]
    assert await zero.table_files("other") == await zero.table_files() == await zero.stored_files()
