"""Dead letters that are tried again: once each, and never over a later record."""

import itertools
import random
from unittest import mock

import pytest

from lakestream.admin.redrives import ask_for_redrive
from lakestream.api.capabilities import BUILT_IN
from lakestream.api.errors import InvalidArgument
from lakestream.api.streams import SchemaType, StreamSchema
from lakestream.roles.compactor import list_dead_letters, maintenance_of
from lakestream.storage.compaction import by_key
from lakestream.tables.delivery.claimed_table import ClaimedTable
from lakestream.tables.delivery.redrive import rounds
from lakestream.tables.delivery.redrive.verdicts import Verdict
from lakestream.tables.state import Removals
from tests.support.crashing import LOGGED, Worker
from tests.support.lake import T0, change, record
from tests.support.logs import read_all
from tests.support.transactions import EngineProducer

APPEND = {"framework": LOGGED}
UPSERT = {"primaryKey": ["id"], "framework": {"writeMode": "UPSERT", **LOGGED}}
CDC = {"framework": {"writeMode": "CDC", **LOGGED}}
STRICT = {"evolution": {"rescue": False}}
DEAD = "n/a"  # In the column `v`, which holds numbers.


def row(id_, v):
    return record({"id": id_, "v": v}, {"id": id_})


def tombstone(id_):
    return record(None, {"id": id_})


async def started(lake, policy, topic="orders", **declared):
    await lake.declare(topic, **declared, **policy, **STRICT)
    first = change("c", after={"id": 0, "v": 0}) if policy is CDC else row(0, 0)
    await lake.deliver(first, topic=topic)


async def ask(lake, policy, topic="orders"):
    await lake.set_policy(topic, **policy)
    await ask_for_redrive(lake.engine.catalog, topic)


async def result(lake, topic="orders"):
    status = await lake.status(topic)
    redrive = status.redrive
    assert (status.state, redrive.done, redrive.failure) == ("RUNNING", True, ""), status
    assert status.dead_letters == redrive.stayed == len(await lake.letters("__offset", table=topic))
    return redrive.passed, redrive.superseded, redrive.stayed


async def redriven(lake, policy):
    await ask(lake, policy)
    await lake.deliver()
    return await result(lake)


async def trim(lake, partition=0):
    log_id, bounds = lake.stream().log_ids[partition], await lake.bounds(partition=partition)
    await lake.engine.logs.trim(log_id, bounds.end)


async def test_letters_that_the_log_has_lost_become_rows_and_the_rest_get_new_reasons(lake):
    await started(lake, APPEND, partitions=2)
    await lake.deliver(record({"id": 1, "v": DEAD}, b"k", T0 + 7, [("h", b"x")]), b"{", row(2, 2))
    await lake.deliver(row(3, DEAD), {"id": 4, "v": DEAD, "new": 1}, partition=1)
    await trim(lake)
    table = lake.engine.catalog.current.resolve(lake.stream())
    listed = await list_dead_letters(lake.engine, lake.stream(), table, lake.secrets)
    assert [(r.records, r.partition, r.offset) for r in listed.reasons] == [(3, 0, 1), (1, 0, 2)]
    assert listed.reasons[0].reason.startswith("field v: ")

    hinted = APPEND | STRICT | {"columns": [{"name": "v", "type": "string"}]}
    with mock.patch.multiple(rounds, ROUND_LETTERS=3, BLOCK_LETTERS=2):
        assert await redriven(lake, hinted) == (3, 0, 1)
    await lake.deliver(row(5, "after"))
    assert await lake.column("id", "v", "new") == [
        *[(0, "0", None), (1, DEAD, None), (2, "2", None), (5, "after", None)],
        *[(3, DEAD, None), (4, DEAD, 1)],
    ]
    _, first, *_ = await lake.column("__offset", "__key", "__headers", "__timestamp")
    assert first[:3] == (1, b"k", [{"name": "h", "value": b"x"}])
    assert first[3].microsecond == 7000
    assert await lake.letters("payload") == [b"{"]
    assert await redriven(lake, hinted) == (0, 0, 1)


async def test_a_letter_that_still_fails_has_its_new_reason(iceberg):
    await iceberg.declare(schema={"type": "AVRO", "definition": '"long"'}, **APPEND)
    await iceberg.deliver({"id": 1}, b"{")
    assert all("framing" in reason for reason in await iceberg.letters("failure_reason"))
    await iceberg.update(schema=StreamSchema(SchemaType.JSON))
    assert await redriven(iceberg, APPEND) == (1, 0, 1)
    (reason,) = await iceberg.letters("failure_reason")
    assert reason.startswith("not JSON")
    await iceberg.deliver({"id": 2})
    assert await iceberg.column("id") == [1, 2]


async def test_a_letter_that_retypes_its_column_waits_for_the_rewrite(iceberg):
    narrow = {"evolution": {"rescue": False, "widenType": False}}
    await iceberg.declare(**APPEND, **narrow)
    await iceberg.deliver(row(0, 10))
    await iceberg.deliver(row(1, 10.5))
    assert await redriven(iceberg, APPEND) == (1, 0, 0)
    assert await iceberg.column("v") == [10, 10.5]


async def test_a_timestamp_beyond_the_table_s_years_comes_from_the_log(iceberg):
    await started(iceberg, APPEND)
    letter = record({"id": 1, "v": DEAD}, at=T0)
    with mock.patch("lakestream.tables.prepare.run_caster._EVERY_YEAR", (0, (T0 - 5) * 1000)):
        await iceberg.deliver(letter)
        assert await redriven(iceberg, APPEND) == (1, 0, 0)
    assert str(T0) in (await iceberg.column("__rescued"))[-1]


async def test_an_old_letter_s_schema_does_not_drop_the_columns_of_later_rows(iceberg):
    def inserted(**after):
        fields = [{"field": name, "type": "int32", "optional": True} for name in after]
        image = {"field": "after", "type": "struct", "optional": True, "fields": fields}
        schema = {"type": "struct", "fields": [image, {"field": "op", "type": "string"}]}
        payload = {"op": "c", "after": after}
        return record({"schema": schema, "payload": payload}, {"id": after["id"]})

    dropping = CDC | {"evolution": {"dropColumn": True}}
    await iceberg.declare(**CDC, **STRICT)
    await iceberg.deliver(inserted(id=0, v=0, note=0))
    # The source drops a column and adds it again, and the table sees neither.
    await iceberg.deliver(inserted(id=1, v=DEAD), inserted(id=2, v=2, note=2))
    await iceberg.set_policy(**dropping)
    await iceberg.deliver(inserted(id=3, v=3, note=3))
    assert await redriven(iceberg, dropping) == (1, 0, 0)
    assert await iceberg.column("id", "note") == [(0, 0), (1, None), (2, 2), (3, 3)]


def dying_after_a_rewrite(worker, rewrite=ClaimedTable.rewrite):
    def dying(*args):
        done = rewrite(*args)
        worker.chance()
        return done

    return mock.patch.object(ClaimedTable, "rewrite", dying)


async def test_a_crash_at_each_step_of_a_redrive(iceberg):
    await crashes_at_each_step(iceberg, APPEND)


async def crashes_at_each_step(lake, policy):
    await started(lake, policy)
    await lake.deliver(b"{")
    for chance in itertools.count():
        await lake.set_policy(**policy, **STRICT)
        await lake.deliver(row(2 * chance + 1, DEAD), row(2 * chance + 2, DEAD))
        await ask(lake, policy)
        worker = Worker(chance, BUILT_IN[lake.harness.type].atomic)
        with worker.running(), dying_after_a_rewrite(worker):
            await lake.deliver()
        await lake.deliver()
        status = await lake.status()
        assert (status.redrive.passed, status.dead_letters) == (2, 1), chance
        assert (status.redrive.done, status.rescued) == (True, 2 * chance + 2), chance
        if not worker.dead:
            break
    assert chance >= 8
    assert await lake.column("id") == list(range(2 * chance + 3))
    assert await lake.letters("payload") == [b"{"]


async def test_no_letter_replaces_a_newer_row_or_brings_back_a_deleted_one(lake):
    await started(lake, UPSERT)
    await lake.deliver(row(1, 1), row(2, 2), row(3, 3), row(6, 6), tombstone(6))
    await lake.deliver(*(row(id_, DEAD) for id_ in (1, 2, 3, 4, 5, 6)))
    await lake.deliver(row(2, 20), tombstone(3), tombstone(5), row(7, DEAD), row(7, DEAD))
    assert await redriven(lake, UPSERT) == (5, 3, 0)
    # The offsets of their letters, except for the newer row of 2.
    assert await lake.by_id("__offset") == {0: 0, 1: 6, 2: 12, 4: 9, 6: 11, 7: 16}


async def test_an_aborted_transaction_hides_no_deletion(iceberg):
    await started(iceberg, UPSERT)
    await iceberg.deliver(row(1, DEAD), row(2, DEAD))
    producer = EngineProducer(iceberg.engine)
    await producer.write(iceberg.stream().log_ids[0], None, key=b'{"id": 1}')
    await producer.end(commit=False)
    await iceberg.deliver(tombstone(2))
    assert await redriven(iceberg, UPSERT) == (1, 1, 0)
    assert await iceberg.by_id("__offset") == {0: 0, 1: 1}


async def test_without_the_log_only_a_letter_before_the_last_deletion_stays(iceberg):
    await started(iceberg, UPSERT)
    await iceberg.deliver(row(1, DEAD), row(0, DEAD), tombstone(1), row(2, DEAD))
    await trim(iceberg)
    assert await redriven(iceberg, UPSERT) == (2, 0, 1)
    assert await iceberg.by_id("__offset") == {0: 2, 2: 4}
    assert await iceberg.letters("failure_reason") == [Verdict.MAYBE_REMOVED.value]


@pytest.mark.parametrize(("trimmed", "counts"), [(False, (1, 1, 0)), (True, (0, 0, 2))])
async def test_letters_from_before_removals_were_noted_go_by_the_log(iceberg, trimmed, counts):
    with mock.patch.object(Removals, "after", lambda self, *_: self):  # As the release did.
        await started(iceberg, UPSERT)
        await iceberg.deliver(row(1, DEAD), row(2, DEAD), b"{", tombstone(1))
    await iceberg.deliver(row(3, 3))
    if trimmed:
        await trim(iceberg)
    passed, superseded, stayed = await redriven(iceberg, UPSERT)
    assert (passed, superseded, stayed - 1) == counts
    assert set(await iceberg.by_id()) == ({0, 3} if trimmed else {0, 2, 3})


async def test_a_deletion_that_came_before_the_table_counts(iceberg):
    await iceberg.declare(**UPSERT | {"primaryKey": ["mistyped"]})
    await iceberg.deliver(row(1, 1), row(2, 2), tombstone(1))
    assert await redriven(iceberg, UPSERT) == (1, 1, 0)
    assert await iceberg.by_id() == {2: 2}


async def test_a_tombstone_that_key_compaction_removed_keeps_the_letter(iceberg):
    config = {
        "cleanup.policy": "compact",
        "delete.retention.ms": "0",
        "min.cleanable.dirty.ratio": "0",
    }
    await started(iceberg, UPSERT, config=config)
    await iceberg.deliver(row(1, DEAD), tombstone(1), row(2, 2))
    for _ in range(2):
        await maintenance_of(iceberg.engine).run()
        await iceberg.deliver(row(2, 2))
    assert await redriven(iceberg, UPSERT) == (0, 0, 1)
    assert set(await iceberg.by_id()) == {0, 2}


async def test_old_aborts_do_not_explain_the_gaps_of_an_unfinished_key_compaction(iceberg):
    config = {"cleanup.policy": "compact,delete", "min.cleanable.dirty.ratio": "0"}
    await started(iceberg, UPSERT, config=config)
    log_id, producer = iceberg.stream().log_ids[0], EngineProducer(iceberg.engine)
    await producer.write(log_id, b"{}", b"{}", b"{}", key=b'{"id": 9}')
    await producer.end(commit=False)
    await iceberg.deliver(row(5, 5))
    await trim(iceberg)
    await iceberg.deliver(row(1, DEAD), tombstone(1), record(b"{", {"id": 1}), row(2, 2))
    with mock.patch.object(by_key, "record_progress", lambda *_: None):
        await maintenance_of(iceberg.engine).run()
    assert [offset for offset, _ in await read_all(iceberg.engine, log_id, 5)] == [7, 8]
    assert await redriven(iceberg, UPSERT) == (0, 0, 2)
    assert set(await iceberg.by_id()) == {0, 2, 5}


async def test_between_partitions_only_an_earlier_append_is_known_to_be_earlier(iceberg):
    await started(iceberg, UPSERT, partitions=2)
    await iceberg.deliver(row(1, 1), tombstone(1), partition=1)
    await iceberg.deliver(*(row(id_, DEAD) for id_ in (1, 2, 3, 4)))
    await iceberg.deliver(row(2, 20), tombstone(3), partition=1)
    assert await redriven(iceberg, UPSERT) == (2, 0, 2)
    assert await iceberg.by_id("__partition") == {0: 0, 1: 0, 2: 1, 4: 0}
    reasons = [Verdict.UNORDERED.value, Verdict.MAYBE_REMOVED.value]
    assert await iceberg.letters("failure_reason") == reasons


async def test_a_letter_of_an_earlier_topic_is_not_ordered_by_its_offset(iceberg):
    await started(iceberg, UPSERT)
    await iceberg.deliver(row(9, 9), row(1, DEAD), row(2, DEAD))
    await iceberg.drop()
    await iceberg.declare(**UPSERT, **STRICT)
    await iceberg.deliver(row(1, 10), tombstone(2), row(3, DEAD))
    assert await redriven(iceberg, UPSERT) == (1, 0, 2)
    assert await iceberg.by_id() == {0: 0, 9: 9, 1: 10, 3: None}


async def test_change_events_keep_their_order(iceberg):
    def image(id_, v, text="short"):
        return {"id": id_, "v": v, "text": text}

    unchanged = "__debezium_unavailable_value"
    await started(iceberg, CDC)
    await iceberg.deliver(*(change("c", after=image(id_, 0)) for id_ in (1, 2, 3)))
    await iceberg.deliver(
        change("u", after=image(1, DEAD, unchanged)),
        change("u", after=image(2, DEAD)),
        change("d", before=image(2, 0)),
        change("u", after=image(3, DEAD, "long" * 1000)),
        change("u", after=image(3, 1, unchanged)),
    )
    assert await redriven(iceberg, CDC) == (1, 1, 1)
    assert await iceberg.column("id", "v", "text") == [
        (0, 0, None),
        (1, None, "short"),
        (3, 1, "short"),
    ]
    assert await iceberg.letters("failure_reason") == [Verdict.SOLE_COPY.value]


async def test_a_redrive_needs_a_table_that_is_not_paused(iceberg):
    await iceberg.declare(framework={"paused": True})
    await iceberg.declare("plain", enabled=False)
    for name, words in ("orders", "is paused"), ("plain", "no table"), ("absent", "no stream"):
        with pytest.raises(InvalidArgument, match=words):
            await ask_for_redrive(iceberg.engine.catalog, name)


async def test_a_rebuild_does_not_repeat_the_last_redrive(iceberg):
    await started(iceberg, APPEND)
    await iceberg.deliver(row(1, DEAD))
    assert await redriven(iceberg, APPEND) == (1, 0, 0)
    await iceberg.set_policy(**APPEND, rebuildToken="again")
    with mock.patch.object(rounds, "RedriveRound", side_effect=AssertionError):
        await iceberg.deliver()
    assert await result(iceberg) == (1, 0, 0)


async def test_random_changes_end_as_their_source_does(iceberg):
    await follows_random_changes(iceberg, ["code"], 7)


async def follows_random_changes(iceberg, key, seed):
    chance, source, policy = random.Random(seed), {}, CDC | {"primaryKey": key}
    await iceberg.declare(**policy, **STRICT)
    source[0] = {"id": 0, "code": "first", "v": 0}
    await iceberg.deliver(change("c", after=source[0]))
    for block in range(4):
        events = []
        for step in range(15):
            old = source.pop(id_ := chance.randrange(1, 12), None)
            if old and chance.random() < 0.3:
                events += [change("d", before={"id": id_, "code": ""}), tombstone(id_)]
                continue
            code = old["code"] if old and chance.random() < 0.7 else f"{block}.{step}"
            source[id_] = {"id": id_, "code": code, "v": chance.choice([step, DEAD])}
            events.append(change("u" if old else "c", after=source[id_]))
        await iceberg.deliver(*events)
    with mock.patch.object(rounds, "BLOCK_LETTERS", 7):
        _, _, stayed = await redriven(iceberg, policy)
    expected = [(r["id"], r["code"], None if r["v"] == DEAD else r["v"]) for r in source.values()]
    assert sorted(await iceberg.column("id", "code", "v")) == sorted(expected)
    assert not stayed, await iceberg.letters("failure_reason")


async def test_no_letter_outlasts_a_later_truncation_even_without_the_log(iceberg):
    await started(iceberg, CDC)
    dead = [change("c", after={"id": id_, "v": DEAD}) for id_ in (1, 2)]
    await iceberg.deliver(dead[0], change("t"), dead[1])
    await trim(iceberg)
    assert await redriven(iceberg, CDC) == (1, 1, 0)
    assert await iceberg.column("id") == [2]


async def test_without_a_key_only_the_inserts_after_the_last_removal_are_applied(iceberg):
    def event(op, before=None, after=None):
        return {"op": op, "before": before, "after": after, "source": {"table": "notes"}}

    await iceberg.declare(**CDC, **STRICT)
    await iceberg.deliver(event("c", after={"id": 0, "v": 0}))
    gone, kept = ({"id": id_, "v": DEAD} for id_ in (1, 2))
    await iceberg.deliver(event("c", after=gone), event("d", before=gone), event("c", after=kept))
    await iceberg.deliver(event("c", after={"id": 3, "v": 3}))
    assert await redriven(iceberg, CDC) == (1, 0, 2)
    assert await iceberg.column("id") == [0, 2, 3]
    reasons = [Verdict.MAYBE_REMOVED.value, Verdict.UNMATCHED.value]
    assert await iceberg.letters("failure_reason") == reasons
