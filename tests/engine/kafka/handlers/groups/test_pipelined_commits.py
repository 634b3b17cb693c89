"""Commits that a client sends without waiting for their responses."""

import threading

import pytest

from lakestream.groups.coordinator import GroupCoordinator
from lakestream.groups.sql import offsets
from lakestream.kafka.limits import Limits
from tests.support.api_cases import codes, topics
from tests.support.brokers import ThreadBroker
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE
from tests.support.wire import Wire

COUNT = 200


def commit_all(wire):
    """Sends commits and then an OffsetFetch, and returns the offset that this finds."""
    wire.create_topic("t")
    for n in range(1, COUNT + 1):
        wire.send("OffsetCommit", 8, group_id="g", topics=topics("t", committed_offset=n))
    wire.send("OffsetFetch", 7, group_id="g", topics=None)
    assert [codes(wire.receive()) for _ in range(COUNT)] == [set()] * COUNT
    return wire.receive().topics[0].partitions[0].committed_offset


@pytest.fixture
def batches(monkeypatch):
    """The offsets of each transaction."""
    found, store = [], offsets.commit

    def noted(connection, batch):
        found.append([each.offset for commit in batch for each in commit.offsets.values()])
        return store(connection, batch)

    monkeypatch.setattr(offsets, "commit", noted)
    return found


def test_they_share_transactions_and_keep_their_order(tmp_path, batches, monkeypatch):
    all_arrived, store, commit = threading.Event(), offsets.commit, GroupCoordinator.commit

    async def arriving(self, sent):
        if any(each.offset == COUNT for each in sent.offsets.values()):
            all_arrived.set()
        await commit(self, sent)

    monkeypatch.setattr(GroupCoordinator, "commit", arriving)
    monkeypatch.setattr(offsets, "commit", lambda *a: all_arrived.wait(DEADLINE) and store(*a))
    with ThreadBroker(Stores.embedded(tmp_path)) as broker, Wire(broker.address) as wire:
        assert commit_all(wire) == COUNT
    assert [n for batch in batches for n in batch] == list(range(1, COUNT + 1))
    assert len(batches) <= 2


def test_they_take_only_half_of_the_memory_for_requests(tmp_path, batches):
    limits = Limits(small_request_memory=30_000)  # A commit is charged about 3,000 bytes.
    with (
        ThreadBroker(Stores.embedded(tmp_path), limits=limits) as broker,
        Wire(broker.address) as wire,
    ):
        assert commit_all(wire) == COUNT
    assert max(map(len, batches)) <= 6
