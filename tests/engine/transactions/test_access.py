"""A transactional id needs a rule of its own, and belongs to one namespace."""

import contextlib

import pytest

from lakestream.api.users import Operation, Rule
from lakestream.kafka.wire.errors import Code
from lakestream_operator import resources
from lakestream_operator.plan.engine.convert import declared_rules
from tests.support import manifests
from tests.support.brokers import running_cluster
from tests.support.security import EVERYTHING, log_in, user
from tests.support.transactions import Transactor, committed_offset, read
from tests.support.wire import Wire

DENIED = Code.TRANSACTIONAL_ID_AUTHORIZATION_FAILED


@pytest.fixture
def connect(embedded_stores):
    with (
        running_cluster(embedded_stores, 1, authentication=True) as cluster,
        contextlib.ExitStack() as stack,
    ):

        def connect(name, rules=EVERYTHING):
            cluster.edit(lambda draft: draft.put_user(user(name, rules)))
            return log_in(stack.enter_context(Wire(cluster.bootstrap)), name)

        yield connect


def listed(wire):
    return [each.transactional_id for each in wire.call("ListTransactions", 2).transaction_states]


def test_only_its_own_namespace_and_a_write_rule_can_touch_a_transaction(connect):
    rule = {"transactionalId": "app-*", "operations": ["Write"]}
    declared = declared_rules(resources.StreamUser.model_validate(manifests.user(access=[rule])))
    owner = connect("shop.app", (*EVERYTHING[:2], *declared))
    owner.create_topic("orders")
    assert Transactor(owner, "other").init() == DENIED
    assert owner.call("FindCoordinator", 3, key="other", key_type=1).error_code == DENIED
    producer = Transactor(owner, "app-1", joins=True).started()
    producer.write("orders", b"open")

    watcher = connect(
        "shop.watcher", (*EVERYTHING[:2], Rule((Operation.DESCRIBE,), transactional_id="*"))
    )
    blind, foreign = connect("shop.blind", EVERYTHING[:2]), connect("bank.app")
    foreign.create_topic("loans")
    for wire, topic in ((watcher, "orders"), (blind, "orders"), (foreign, "loans")):
        intruder = Transactor(wire, "app-1", joins=True)
        intruder.producer_id, intruder.epoch = producer.producer_id, producer.epoch
        marker = {
            "producer_id": producer.producer_id,
            "topics": [{"name": topic, "partition_indexes": [0]}],
        }
        [marked] = wire.call("WriteTxnMarkers", 1, markers=[marker]).markers
        codes = {
            *(intruder.init(), intruder.produce(topic, b"x"), *intruder.add(topic, 0)),
            *(intruder.add_group("g"), intruder.stage("g", topic, 1), intruder.end(False)),
            marked.topics[0].partitions[0].error_code,
        }
        assert codes == {DENIED}
        assert intruder.describe().error_code == (0 if wire is watcher else DENIED)
        assert listed(wire) == (["app-1"] if wire is watcher else [])

    assert producer.stage("own", "orders", 1) == producer.end(True) == 0
    assert read(owner, "orders") == ([b"open"], 1)
    theirs = Transactor(foreign, "theirs", joins=True).started()
    assert theirs.stage("own", "loans", 1) == Code.GROUP_AUTHORIZATION_FAILED
    assert committed_offset(foreign, "own", "loans")[0] == Code.GROUP_AUTHORIZATION_FAILED
