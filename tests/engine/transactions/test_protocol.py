"""Both protocols of transactions on the wire, through two brokers."""

import asyncio
import copy
import threading
import time
from unittest import mock

import pytest

from lakestream.api import transactions as rules
from lakestream.api.records import Record
from lakestream.kafka.wire.errors import Code
from lakestream.metadata.log import transactional_ids, undecided
from lakestream.records import batches
from lakestream.storage.read import tail
from lakestream.storage.write.committer import Committer
from lakestream.transactions.sql import offsets as staged_offsets
from tests.support.brokers import unique
from tests.support.transactions import Transactor, committed_offset, read, transactional_batch
from tests.support.waiting import DEADLINE, until
from tests.support.wire import Wire, fetch_fields, produce_fields


def plain(wire, topic, value):
    assert wire.produce(topic, batches.encode([Record(value)])).error_code == 0


def offset_at(wire, topic, timestamp, committed):
    topics = [{"name": topic, "partitions": [{"timestamp": timestamp}]}]
    reply = wire.call("ListOffsets", 7, topics=topics, isolation_level=int(committed))
    return reply.topics[0].partitions[0].offset


def edit_row(cluster, name, **fields):
    def edit(connection):
        [row] = transactional_ids.lock(connection, [name]).values()
        for field, value in fields.items():
            setattr(row, field, value)
        transactional_ids.save(connection, [row])

    cluster.brokers[0].run(lambda engine: engine.metadata.write(edit, watermark=False))


@pytest.mark.parametrize("profile", ["Auto", "Standard"])
def test_only_committed_records_are_read_and_none_before_an_earlier_transaction_ends(
    a, b, joins, profile
):
    a.create_topic(topic := unique(), 2, {"lakestream.profile": profile})
    first, second = (Transactor(wire, joins=joins).started() for wire in (a, b))
    plain(a, topic, b"before")
    first.write(topic, b"doomed", b"doomed")
    first.write(topic, b"doomed", partition=1)
    second.write(topic, b"kept")
    plain(b, topic, b"between")
    first.write(topic, b"doomed")
    second.write(topic, b"other", partition=1)
    assert second.end(True) == 0

    assert read(b, topic) == ([b"before"], 1)
    assert len(read(b, topic, committed=False)[0]) == 6
    for offset in (1, 3):  # A position past the stable offset is not out of range.
        found = a.fetch(topic, offset, isolation_level=1)
        assert (found.error_code, found.last_stable_offset, found.high_watermark) == (0, 1, 6)
        assert not found.records
    assert [offset_at(b, topic, -1, committed) for committed in (True, False)] == [1, 6]
    assert [offset_at(b, topic, 0, committed) for committed in (True, False)] == [0, 0]

    assert first.end(False) == 0
    for committed in (True, False):
        assert read(b, topic, 0, committed) == ([b"before", b"kept", b"between"], 6)
        assert read(a, topic, 1, committed) == ([b"other"], 2)


def test_a_search_by_time_finds_no_open_record(a, topic):
    Transactor(a).started().write(topic, b"open")
    for timestamp in (0, -3):
        assert [offset_at(a, topic, timestamp, committed) for committed in (True, False)] == [-1, 0]


def test_a_commit_wakes_waiting_fetches_without_a_poll(cluster, a, b, topic, monkeypatch):
    producer = Transactor(a).started()
    producer.write(topic, b"one")
    broker = cluster.brokers[1 if cluster.brokers[0].engine.metadata.is_postgresql else 0]
    with Wire(broker.address) as consumer:
        assert not consumer.fetch(topic, 0, isolation_level=1, max_wait_ms=300).records
        monkeypatch.setattr(tail.Tail, "_take", lambda *_: {})
        fields = fetch_fields(topic, {0: 0}, isolation_level=1, max_wait_ms=30_000)
        consumer.send("Fetch", 12, **fields)
        until(lambda: broker.engine.tail._waiters)

        def woken():
            assert producer.end(True) == 0
            producer.write(topic, b"more")  # The notice is lost until a listener is known of.
            return not broker.engine.tail._waiters

        until(woken, timeout=15)
        assert b"one" in bytes(consumer.receive().responses[0].partitions[0].records)


@pytest.mark.parametrize("commit", [False, True])
def test_a_batch_is_not_taken_for_a_retry_of_one_in_an_earlier_transaction(a, topic, commit):
    producer = Transactor(a).started()
    producer.write(topic, b"first")
    assert producer.end(commit) == 0
    assert producer.add(topic, 0) == [0]
    for sequence, code in [(0, Code.UNKNOWN_PRODUCER_ID), (1, 0)] * 2:  # The last is a true retry.
        producer.sequences[topic, 0] = sequence
        assert producer.produce(topic, b"second") == code
    assert producer.end(True) == 0
    assert read(a, topic) == ([b"first"] * commit + [b"second"], 2)


def test_a_batch_that_waited_in_a_broker_does_not_join_the_next_transaction(cluster, a, b, topic):
    producer, commit = Transactor(a).started(), Committer.commit
    held, released = threading.Event(), threading.Event()

    async def late(self, appends):
        held.set()
        await asyncio.to_thread(released.wait, DEADLINE)
        await commit(self, appends)

    assert producer.add(topic, 0) == [0]
    batch = transactional_batch([b"doomed"], producer.producer_id, producer.epoch, 0)
    with mock.patch.object(Committer, "commit", late):
        b.send(
            "Produce", 9, **produce_fields(topic, batch, 0) | {"transactional_id": producer.name}
        )
        assert held.wait(DEADLINE)
        time.sleep(1.2)  # Beyond the error with which a batch's age is known.
        assert (producer.end(False), producer.add(topic, 0)) == (0, [0])
        released.set()
        [answer] = b.receive().responses[0].partition_responses
    assert answer.error_code == Code.NOT_ENOUGH_REPLICAS
    producer.write(topic, b"kept")
    assert producer.end(True) == 0
    assert read(a, topic) == ([b"kept"], 1)


def test_a_new_producer_aborts_and_fences_the_old(a, b, topic, joins):
    old = Transactor(a, joins=joins).started()
    old.write(topic, b"old")
    new = Transactor(b, old.name, joins).started()
    assert (new.producer_id, new.epoch) == (old.producer_id, 2)
    new.write(topic, b"new", partition=1)
    assert old.produce(topic, b"zombie") == Code.INVALID_PRODUCER_EPOCH
    assert old.produce(topic, b"zombie", partition=2) == Code.INVALID_PRODUCER_EPOCH
    assert old.stage("g", topic, 1) == Code.INVALID_PRODUCER_EPOCH
    assert old.add(topic, 0) == [Code.PRODUCER_FENCED]
    assert old.add(topic, 0, version=1) == [Code.INVALID_PRODUCER_EPOCH]
    assert old.add_group("g") == old.end(True) == old.end(False) == Code.PRODUCER_FENCED
    assert (old.init(), old.init(3)) == (Code.PRODUCER_FENCED, Code.INVALID_PRODUCER_EPOCH)
    assert new.end(True) == 0
    assert [read(a, topic, p) for p in range(3)] == [([], 1), ([b"new"], 1), ([], 0)]


def test_the_older_protocol_writes_only_to_added_partitions(a, topic):
    producer = Transactor(a).started()
    assert producer.add(topic, 0, 7) == [Code.OPERATION_NOT_ATTEMPTED, 3]
    assert producer.produce(topic, b"x") == Code.INVALID_TXN_STATE
    assert producer.produce(topic, b"x", version=11) == Code.TRANSACTION_ABORTABLE
    assert producer.stage("g", topic, 1) == Code.INVALID_TXN_STATE
    assert producer.end(True) == producer.end(False) == Code.INVALID_TXN_STATE
    producer.write(topic, b"one")
    assert producer.end(True) == 0
    assert producer.produce(topic, b"late") == Code.INVALID_TXN_STATE
    stranger = Transactor(a)
    stranger.producer_id, stranger.epoch = producer.producer_id, 0
    assert stranger.produce(topic, b"x") == stranger.end(True) == Code.INVALID_PRODUCER_ID_MAPPING
    nameless = a.produce(topic, transactional_batch([b"x"], producer.producer_id, 0, 1))
    assert nameless.error_code == Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
    assert read(a, topic, committed=False) == ([b"one"], 1)


@pytest.mark.parametrize("commit", [True, False])
def test_a_repeated_request_gets_the_recorded_outcome(a, b, topic, joins, commit):
    producer = Transactor(a, joins=joins).started()
    producer.write(topic, b"once")
    producer.sequences.clear()
    assert producer.produce(topic, b"once") == 0
    again, contrary = copy.copy(producer), copy.copy(producer)
    again.wire = b
    assert producer.end(commit) == again.end(commit) == 0
    assert again.who == producer.who
    assert producer.epoch == int(joins)
    assert contrary.end(not commit) == Code.INVALID_TXN_STATE
    assert read(a, topic) == ([b"once"] * commit, 1)


def test_a_delayed_end_does_not_end_the_next_transaction(cluster, a, b, topic, joins):
    producer = Transactor(a, joins=joins).started()
    producer.write(topic, b"first")
    delayed = copy.copy(producer)
    producer.wire = b
    assert producer.end(True) == 0
    producer.write(topic, b"second")
    assert delayed.end(True) == (Code.PRODUCER_FENCED if joins else Code.NOT_COORDINATOR)
    assert producer.end(False) == 0
    assert read(b, topic) == ([b"first"], 2)


def test_an_exhausted_epoch_brings_a_new_producer_id(cluster, a, topic):
    producer = Transactor(a, joins=True).started()
    first_id, producer.epoch = producer.producer_id, 32766
    edit_row(cluster, producer.name, producer=rules.ProducerEpoch(first_id, 32766))
    producer.write(topic, b"aborted")
    again = copy.copy(producer)
    assert producer.end(False) == again.end(False) == 0
    assert (producer.who, producer.epoch) == (again.who, 0)
    assert producer.producer_id != first_id
    producer.write(topic, b"kept")
    assert producer.end(True) == 0
    assert read(a, topic) == ([b"kept"], 2)


def test_a_transaction_that_times_out_is_aborted_and_its_producer_may_go_on(cluster, a, b, topic):
    producer = Transactor(a).started()
    producer.write(topic, b"slow")
    assert producer.add_group(topic) == producer.stage(topic, topic, 5) == 0
    edit_row(cluster, producer.name, timeout_ms=1)
    until(lambda: producer.describe().transaction_state == "CompleteAbort")
    assert producer.end(True) == Code.PRODUCER_FENCED
    assert committed_offset(b, topic, topic) == (0, -1)
    assert producer.init() == 0
    producer.write(topic, b"quick")
    assert producer.end(True) == 0
    assert read(b, topic) == ([b"quick"], 2)


def test_an_idle_id_expires(cluster, a):
    producer = Transactor(a).started()
    edit_row(cluster, producer.name, ended_at=0)
    until(lambda: producer.describe().error_code == Code.TRANSACTIONAL_ID_NOT_FOUND)
    assert producer.add_group("g") == Code.INVALID_PRODUCER_ID_MAPPING


def test_offsets_take_effect_with_the_commit_and_are_unstable_until_then(a, b, topic, joins):
    producer, group = Transactor(a, joins=joins).started(), unique()
    for offset, commit, before in ((5, True, -1), (9, False, 5)):
        assert joins or producer.add_group(group) == 0
        assert producer.stage(group, topic, offset) == 0
        assert committed_offset(b, group, topic) == (Code.UNSTABLE_OFFSET_COMMIT, -1)
        assert committed_offset(b, group, topic, stable=False) == (0, before)
        assert producer.end(commit) == 0
        assert committed_offset(b, group, topic) == (0, 5)


def test_offsets_need_a_current_member_and_outlive_their_group(a, topic):
    producer, group = Transactor(a, joins=True).started(), unique()
    member = {"member_id": "gone", "generation_id": 1}
    assert producer.stage(group, topic, 1, **member) == Code.ILLEGAL_GENERATION
    assert producer.stage(group, topic, 2) == 0
    assert producer.stage(group, topic, 3, **member) == Code.UNKNOWN_MEMBER_ID
    assert a.call("DeleteGroups", 2, groups_names=[group]).results[0].error_code == 0
    assert producer.end(True) == 0
    assert committed_offset(a, group, topic) == (0, 2)


def test_staged_metadata_is_bounded(a, topic, monkeypatch):
    monkeypatch.setattr(staged_offsets, "MAX_GROUP_METADATA_BYTES", 250)
    producer = Transactor(a, joins=True).started()

    def stage(partition):
        partitions = [{"partition_index": partition, "committed_metadata": "m" * 100}]
        return producer.stage(topic, topic, 0, topics=[{"name": topic, "partitions": partitions}])

    assert [stage(p) for p in (0, 1, 1, 2)] == [0, 0, 0, Code.OFFSET_METADATA_TOO_LARGE]


def test_a_large_abort_goes_in_steps_and_spares_its_neighbours(a, topic, monkeypatch):
    monkeypatch.setattr(undecided, "ABORTED_LOGS", 2)
    monkeypatch.setattr(undecided, "ABORTED_ENTRIES", 4)
    producer = Transactor(a, joins=True).started()
    producer.write(topic, b"earlier")
    assert producer.end(True) == 0
    for _ in range(5):
        for partition in range(3):
            producer.write(topic, b"doomed", partition=partition)
        plain(a, topic, b"plain")
    assert producer.end(False) == 0
    expected = [([b"earlier"] + [b"plain"] * 5, 11), ([], 5), ([], 5)]
    assert [read(a, topic, partition) for partition in range(3)] == expected


@pytest.mark.parametrize("commit", [True, False])
def test_deleted_topics_and_records_do_not_stop_a_transaction(a, topic, commit):
    a.create_topic(doomed := unique())
    producer = Transactor(a).started()
    producer.write(doomed, b"x")
    producer.write(topic, b"trimmed", b"left")
    assert a.call("DeleteTopics", 5, topic_names=[doomed]).responses[0].error_code == 0
    a.call("DeleteRecords", 2, topics=[{"name": topic, "partitions": [{"offset": 1}]}])
    assert (read(a, topic, offset=1), offset_at(a, topic, -1, True)) == (([], 1), 1)
    assert producer.end(commit) == 0
    assert read(a, topic, offset=1) == ([b"left"] * commit, 2)


def test_limits_are_refused_and_nothing_is_lost(cluster, a, topic, monkeypatch):
    for timeout_ms in (0, rules.MAX_TIMEOUT_MS + 1):
        assert Transactor(a, timeout_ms=timeout_ms).init() == Code.INVALID_TRANSACTION_TIMEOUT
    for name in ("x" * (rules.MAX_ID_BYTES + 1), "a\0b"):
        assert Transactor(a, name).init() == Code.INVALID_REQUEST
    monkeypatch.setattr(rules, "MAX_PARTITIONS", 2)
    producer, idle = Transactor(a, joins=True).started(), Transactor(a).started()
    assert [producer.produce(topic, b"x", partition=p) for p in range(3)] == [0, 0, 44]
    assert producer.add(topic, 2) == [Code.POLICY_VIOLATION]
    monkeypatch.setattr(rules, "MAX_IDS_OF_NAMESPACE", 1)
    assert Transactor(a).init() == Code.POLICY_VIOLATION
    now = producer.describe().transaction_start_time_ms
    edit_row(cluster, idle.name, ended_at=now - 2 * rules.SHORTEST_LIFETIME_MS)
    assert Transactor(a).init() == 0
    assert idle.describe().error_code == Code.TRANSACTIONAL_ID_NOT_FOUND
    assert producer.end(True) == 0


def test_tools_find_describe_and_abort_a_transaction(a, b, topic):
    producer, idle = (
        Transactor(a, f"{topic}-open").started(),
        Transactor(a, f"{topic}-idle").started(),
    )
    plain(a, topic, b"before")
    producer.write(topic, b"open")
    producer.write(topic, b"open", partition=2)

    def listed(**filters):
        filters = {"transactional_id_pattern": f"{topic}-.*", **filters}
        replies = [wire.call("ListTransactions", 2, **filters) for wire in (a, b)]
        return sorted(s.transactional_id[-4:] for r in replies for s in r.transaction_states)

    assert listed() == ["idle", "open"]
    assert listed(state_filters=["Ongoing", "Odd"]) == ["open"]
    assert listed(producer_id_filters=[idle.producer_id]) == ["idle"]
    assert listed(state_filters=["Ongoing"], duration_filter=10**7) == []
    assert listed(state_filters=["Odd"]) == listed(transactional_id_pattern=topic) == []
    assert a.call("ListTransactions", 2, state_filters=["Odd"]).unknown_state_filters == ["Odd"]
    assert a.call("ListTransactions", 2, transactional_id_pattern="a)(").error_code == 128
    state = producer.describe()
    assert (state.transaction_state, state.transaction_timeout_ms) == ("Ongoing", 600_000)
    assert [(each.topic, list(each.partitions)) for each in state.topics] == [(topic, [0, 2])]
    partition = [{"name": topic, "partition_indexes": [0]}]
    [active] = (
        b.call("DescribeProducers", 0, topics=partition).topics[0].partitions[0].active_producers
    )
    assert (active.producer_id, active.current_txn_start_offset) == (producer.producer_id, 1)

    def mark(epoch, commit=False):
        marker = {"producer_id": active.producer_id, "producer_epoch": epoch, "topics": partition}
        reply = b.call("WriteTxnMarkers", 1, markers=[marker | {"transaction_result": commit}])
        return reply.markers[0].topics[0].partitions[0].error_code

    assert (mark(0, commit=True), mark(7)) == (Code.INVALID_REQUEST, Code.INVALID_PRODUCER_EPOCH)
    assert mark(0) == mark(0) == 0
    assert [read(a, topic, p) for p in (0, 2)] == [([b"before"], 2), ([], 1)]
    assert producer.end(True) == Code.PRODUCER_FENCED
