"""A value that does not fit its column is kept in `__rescued`, on every sink."""

from datetime import UTC, datetime

from tests.support.lake import DEBEZIUM, T0, UPSERT, change, record

STRICT = {"evolution": {"rescue": False}}


async def test_a_value_of_another_kind_is_a_row(lake):
    await lake.declare()
    for value in "x", {"k": 1}, 1.5:
        await lake.deliver({"data": value})
    await lake.deliver([1])
    assert await lake.column("data") == ["x", None, "1.5", None]
    assert await lake.rescued() == [None, {"data": {"k": 1}}, {"data": 1.5}, {"$": [1]}]
    assert await lake.rows("orders_dlt") is None


async def test_without_rescue_the_record_is_bad_and_the_column_comes_when_it_is_needed(lake):
    await lake.declare(**STRICT)
    await lake.deliver({"n": 1, "tags": []})
    await lake.deliver({"n": "x", "new": 1})
    assert await lake.letters("failure_reason") == ["field n: expected an integer, found a string"]
    await lake.set_policy()
    await lake.deliver({"n": 2})
    assert not {"__rescued", "new"} & (await lake.rows())[0].keys()
    await lake.deliver({"n": "y"})
    assert await lake.column("n", "__rescued") == [(1, None), (2, None), (None, '{"n":"y"}')]


async def test_an_upsert_replaces_what_was_rescued_and_a_key_is_never_approximated(lake):
    framework = {"writeMode": "UPSERT", "errorHandling": {"mode": "LOG"}}
    await lake.declare(**UPSERT | {"framework": framework})
    await lake.deliver({"id": 1, "v": 1}, {"id": 2, "v": 2})
    await lake.deliver({"id": 1, "v": "x"}, {"id": "2", "v": 0}, record(None, {"id": "1"}))
    assert await lake.by_id("__rescued") == {1: '{"v":"x"}', 2: None}
    assert await lake.letters("__offset") == [3, 4]
    await lake.deliver({"id": 1, "v": 3})
    assert await lake.column("v", "__rescued") == [(2, None), (3, None)]


async def test_a_change_event_rescues_only_from_its_row(iceberg):
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(change("c", after={"id": 1, "a": 1, "b": 1}))
    await iceberg.deliver(change("u", {"id": 1, "a": "x"}, {"id": 1, "a": 2, "b": "y"}))
    assert await iceberg.rescued() == [{"b": "y"}]


async def test_a_timestamp_in_microseconds_is_rescued(lake):
    await lake.declare()
    await lake.deliver(record({"n": 1}, at=T0 * 1000), {"n": 2}, record(b"{", at=2**63 - 1))
    last, _ = await lake.column("__timestamp")
    assert last > datetime(2299, 1, 1, tzinfo=UTC)
    assert await lake.rescued() == [{"$timestamp": T0 * 1000}, None]
    assert await lake.letters("__offset") == [2]
