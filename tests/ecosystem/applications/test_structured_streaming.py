"""Spark Structured Streaming, with its Kafka source and its Kafka sink."""

from pathlib import Path

import pytest

from tests.ecosystem.applications.rig import Program, by_key
from tests.support import spark
from tests.support.transactions import Transactor

pytestmark = pytest.mark.long


def test_each_record_is_copied_once_and_aborted_ones_are_no_data_loss(brokers, tmp_path):
    brokers.create("orders", "orders-copy", "payments", "payments-copy")
    with brokers.connect() as wire:
        payer = Transactor(wire, joins=True).started()
        for number in range(5):  # The partition begins and ends with a gap.
            payer.write("payments", b"%d" % number, key=b"key")
            assert payer.end(commit=number % 2 == 1) == 0
    program = Path(__file__).with_name("Copying.java")
    command = spark.command(tmp_path, program, brokers.bootstrap, artifacts=[spark.KAFKA_CONNECTOR])
    with Program(command, tmp_path, spark.ON_LOOPBACK) as queries:
        with brokers.fed("orders") as orders:
            # Spark's clients are Kafka 3's, which never go back to their bootstrap addresses. One
            # that last asked while the first broker was dead knows only the second.
            brokers.kill_each(queries, "orders-copy", in_transaction=False, restart_all=True)
        queries.wait_for(lambda: set(brokers.read("orders-copy")) >= set(orders), "the last order")
        queries.wait_for((tmp_path / "payments/commits/0").exists, "the batch of payments")
    assert by_key(brokers.read("orders-copy")) == by_key(orders)
    assert brokers.read("payments-copy") == [("key", "1"), ("key", "3")]
