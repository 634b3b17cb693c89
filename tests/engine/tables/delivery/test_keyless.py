"""A CDC table follows a source table that has no key, and so may have equal rows."""

import itertools
import json
from unittest import mock

import pytest

from lakestream.api.capabilities import BUILT_IN
from lakestream.tables.prepare import prepare
from tests.engine.tables.delivery.test_redrive import CDC, STRICT, redriven
from tests.support.crashing import Worker
from tests.support.debezium import UNCHANGED, Declared, SourceLog, sent_by
from tests.support.lake import DEBEZIUM, T0, change, record

INT, TEXT, DOUBLE = ({"type": name} for name in ("int32", "string", "double"))


def event(op, before=None, after=None):
    return record({"op": op, "before": before, "after": after})


async def rows(lake, *names):
    assert (await lake.status()).state == "RUNNING"
    return sorted(await lake.column(*names or ("id", "v")), key=str)


async def test_a_change_is_applied_to_one_of_equal_rows(lake):
    a, b = {"id": 1, "v": None, "list": None}, {"id": 1, "v": "b", "list": [1.5]}
    await lake.declare(**DEBEZIUM)
    await lake.deliver(*[event("r", after=a)] * 3, event("c", after=b), event("d", b), record(None))
    assert await rows(lake) == [(1, None)] * 3
    await lake.deliver(event("u", a, b), event("d", a), record(None))
    assert await rows(lake) == [(1, "b"), (1, None)]
    await lake.deliver(event("u", b, b | {"id": 2, "v": UNCHANGED}), event("d", a | {"id": 9}))
    assert await rows(lake) == [(1, None), (2, "b")]
    await lake.deliver(event("c", after=a), event("t"), event("c", after=a), event("u", a, b))
    assert await rows(lake) == [(1, "b")]


async def test_rows_that_differ_only_in_a_rescued_value_are_not_equal(iceberg):
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(event("c", after={"id": 1}))
    await iceberg.deliver(*(event("c", after={"id": text}) for text in "xyz"))
    await iceberg.deliver(event("d", {"id": "y"}), event("d", {"id": "w"}))
    rescued = [text and json.loads(text) for text in await iceberg.column("__rescued")]
    assert rescued == [None, {"id": "x"}, {"id": "z"}]


async def test_rows_are_found_after_their_table_was_altered(lake):
    source = Declared(id=INT, v=DOUBLE, gone=INT)

    def event(op, before=None, after=None):
        images = (row and dict(zip(source.columns, row, strict=True)) for row in (before, after))
        return source.event(op, *images, keyed=False)

    await lake.declare(**DEBEZIUM)
    await lake.deliver(*(event("c", after=(n, 1e20, 5)) for n in (1, 1, 1, 2, 3)))
    source.columns = {"id": INT, "v": DOUBLE, "added": INT}  # With the default 7.
    await lake.deliver(event("d", (2, 1e20, 7)), event("c", after=(4, 0.5, None)))
    await lake.deliver(event("d", (4, 0.5, 8)), *[event("u", (1, 1e20, 7), (1, 1e20, 7))] * 3)
    assert await rows(lake, "id", "added") == [(1, 7)] * 3 + [(3, None), (4, None)]

    source.columns["v"] = TEXT  # The source spells its numbers in a way of its own.
    await lake.deliver(event("u", (3, "1.0E20", 7), (3, "x", 7)), event("d", (4, "0.5", None)))
    await lake.deliver(event("d", (1, "1.0E20", 7)), event("c", after=(5, "y", 7)))
    await lake.deliver(event("d", (5, "z", 7)))
    assert await rows(lake, "id") == [1, 1, 3, 5]


async def test_changes_from_before_and_after_an_alteration_each_get_one_of_equal_rows(iceberg):
    old, new = Declared(id=INT), Declared(id=INT, added=INT)
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*[old.event("c", after={"id": 1}, keyed=False)] * 9)
    await iceberg.deliver(
        old.event("d", {"id": 1}, keyed=False), new.event("d", {"id": 1, "added": 7}, keyed=False)
    )
    assert await rows(iceberg, "id") == [1] * 7


async def test_plain_json_gains_and_loses_columns(iceberg):
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*(event("c", after={"id": n, "v": "a"}) for n in (1, 2, 3)))
    await iceberg.deliver(event("d", {"id": 1, "v": None}), event("d", {"id": 2, "added": 7}))
    assert await rows(iceberg, "id") == [1, 3]


@pytest.mark.parametrize("op", ["u", "d"])
async def test_a_change_without_its_old_row_is_a_bad_record(iceberg, op):
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(event("c", after={"id": 1}), event(op, after={"id": 2}))
    status = await iceberg.status()
    assert (status.state, await iceberg.column("id")) == ("SUSPENDED", [1])
    assert "offset 1: the source table has no key, and the event has no row" in status.message


async def test_a_source_table_that_gains_a_key(iceberg):
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*(event("c", after={"id": n, "v": "a"}) for n in (1, 2)))
    await iceberg.deliver(change("u", after={"id": 1, "v": "b"}), change("d", {"id": 2, "v": ""}))
    assert await rows(iceberg) == [(1, "b")]


@pytest.mark.parametrize(
    ("connector", "runs"),
    [("postgresql", "ab"), ("postgresql", ["", ""]), ("mysql", "ab"), ("sqlserver", "ab")],
)
async def test_events_that_connect_sends_again_change_nothing(iceberg, connector, runs):
    log = SourceLog(connector, keyed=False)
    events = [*map(log.insert, (1, 1, 1)), log.delete(1), log.insert(2)]
    events += [log.insert(2, number=5), log.insert(2, number=5), log.delete(1)]
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*sent_by(runs[0], *events[:6]))
    await iceberg.deliver(*sent_by(runs[1], *events[2:5], later_ms=60_000))
    assert await rows(iceberg, "id") == [1, 1, 2, 2]
    await iceberg.deliver(*sent_by(runs[1], *events[5:], later_ms=60_000))
    await iceberg.deliver(*sent_by(runs[1] * 2, events[-1], later_ms=90_000))
    assert await rows(iceberg, "id") == [1, 2, 2, 2]


async def test_mysql_sends_again_what_began_after_its_last_event(iceberg):
    log = SourceLog("mysql", keyed=False)
    events = [log.insert(1), log.insert(2), log.insert(3, ts_ms=T0 - 30_000)]
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*sent_by("a", *events))
    await iceberg.deliver(*sent_by("b", *events, later_ms=60_000))
    assert await rows(iceberg, "id") == [1, 2, 3]
    anew = SourceLog("mysql", keyed=False, at=T0 + 90_000)
    await iceberg.deliver(*sent_by("c", anew.insert(4)))
    assert await rows(iceberg, "id") == [1, 2, 3, 4]


async def test_mysql_spells_json_in_one_way_in_a_snapshot_and_in_another_in_its_log(lake):
    log = SourceLog("mysql", keyed=False)
    spellings = {
        '{"a": [null, {"é": "😀"}], "b": 1}': '{"a":[null,{"é":"😀"}],"b":1}',
        "[1e300]": f"[{int(1e300)}]",
        "[1.0, 1e-7]": "[1.0,1.0E-7]",
        "[1, 2]": "[1,2]",
    }
    kept = ["[1, 2]", "[9007199254740993]", "no JSON"]
    await lake.declare(**DEBEZIUM)
    await lake.deliver(*(log.insert(1, text, op="r") for text in (*spellings, *kept)))
    await lake.deliver(*(log.delete(1, text) for text in (*spellings.values(), f"[{2**53}]")))
    assert await rows(lake, "v") == sorted(kept, key=str)
    await lake.deliver(log.insert(1, "[1,2]"))
    await lake.deliver(log.delete(1, "[1,2]"))  # An equal row comes first.
    assert await rows(lake, "v") == sorted(kept, key=str)


async def test_a_last_insert_that_comes_again_is_known_by_the_connectors_run(iceberg):
    log = SourceLog(keyed=False)
    insert = log.insert(1)
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*sent_by("a", insert))
    await iceberg.deliver(*sent_by("b", insert, log.insert(2, number=1), later_ms=60_000))
    await iceberg.deliver(*sent_by("c", SourceLog(keyed=False, at=T0 + 90_000).insert(3)))
    assert await rows(iceberg, "id") == [1, 2, 3]


@pytest.mark.parametrize("connector", ["postgresql", "mysql"])
async def test_a_snapshot_replaces_the_rows(iceberg, connector):
    log = SourceLog(connector, keyed=False)
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*log.snapshot(1, 1, 2)[:2])  # Connect crashes.
    again = log.snapshot(1, 1, 2, 3)
    await iceberg.deliver(*again[:2])
    # A transaction that was open during the snapshot has an earlier place in the log.
    await iceberg.deliver(*again[2:], log.insert(4, number=1), log.delete(1))
    assert await rows(iceberg, "id") == [1, 2, 3, 4]
    await iceberg.deliver(log.insert(5), *log.snapshot(5, 6), *log.snapshot(6), log.insert(7))
    assert await rows(iceberg, "id") == [6, 7]


async def test_a_snapshot_replaces_the_rows_of_every_partition(iceberg):
    log = SourceLog(keyed=False)
    old, late, new = log.snapshot(1, 2, 3), log.insert(4), log.snapshot(5, 6, 7)
    await iceberg.declare(partitions=3, **DEBEZIUM)
    await iceberg.deliver(old[1], partition=1)
    await iceberg.deliver(old[0])
    await iceberg.deliver(log.insert(8), partition=1)  # It has overtaken the second snapshot.
    assert await rows(iceberg, "id") == [1, 2, 8]
    await iceberg.deliver(*new[1:])
    await iceberg.deliver(old[2], late, new[0], partition=2)
    assert await rows(iceberg, "id") == [5, 6, 7, 8]


async def test_the_rows_of_an_old_connectors_snapshot_may_each_have_a_time(iceberg):
    log = SourceLog(keyed=False)
    await iceberg.declare(**DEBEZIUM)
    await iceberg.deliver(*(log.snapshot(n, version="1.9.8.Final")[0] for n in (1, 2)))
    assert await rows(iceberg, "id") == [1, 2]


async def test_a_change_may_overtake_its_row_in_another_partition(iceberg):
    log = SourceLog(keyed=False)
    kept, first, second = map(log.insert, (0, 1, 2))
    update = log.event("u", {"id": 1, "v": "a"}, {"id": 1, "v": "b"})
    unknown, again, delete = log.delete(3), log.insert(3), log.delete(2)
    await iceberg.declare(partitions=2, **DEBEZIUM)
    await iceberg.deliver(kept, update, unknown)
    await iceberg.produce(delete)
    await iceberg.deliver(first, second, again, partition=1)
    assert await rows(iceberg) == [(0, "a"), (1, "b"), (3, "a")]


async def test_a_block_has_a_limited_number_of_changes(iceberg):
    await iceberg.declare(**DEBEZIUM)
    inserts = (event("c", after={"id": n % 3}) for n in range(9))
    with mock.patch.object(prepare, "MAX_BEFORES", 2):
        await iceberg.deliver(*inserts, *(event("d", {"id": n}) for n in (0, 0, 1, 0, 2)))
    assert await rows(iceberg, "id") == [1, 1, 2, 2]


async def test_a_crash_at_each_step_removes_one_row(lake):
    old, new = {"id": 1}, {"id": 2}
    await lake.declare(framework={"writeMode": "CDC", "commit": {"maxRetries": 0}})
    await lake.deliver(*[event("c", after=old)] * 30)
    for chance in itertools.count():
        worker = Worker(chance, BUILT_IN[lake.harness.type].atomic)
        with worker.running():
            await lake.deliver(event("d", old), event("u", old, new))
        await lake.deliver(event("c", after=old))
        assert await rows(lake, "id") == [1] * (29 - chance) + [2] * (chance + 1), chance
        if not worker.dead:
            break
    assert chance >= 4


async def test_a_redrive_adds_equal_rows_but_none_that_a_snapshot_has_replaced(iceberg):
    log = SourceLog(keyed=False)
    await iceberg.declare(**CDC, **STRICT)
    await iceberg.deliver(log.insert(0, 0))
    await iceberg.deliver(log.insert(1))
    await iceberg.deliver(*log.snapshot(2, 2, 3, last_v=0))
    assert await rows(iceberg, "id") == [3]
    assert await redriven(iceberg, CDC) == (2, 1, 0)
    assert (await rows(iceberg, "id"), await iceberg.letters("payload")) == ([2, 2, 3], [])
