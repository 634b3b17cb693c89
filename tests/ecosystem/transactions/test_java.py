"""Java's producer, which speaks the protocol of KIP-890, with its consumer and admin client."""

import subprocess
from pathlib import Path

from tests.support.apache_kafka import LOGGER
from tests.support.brokers import running_cluster
from tests.support.jvm import KAFKA, java
from tests.support.waiting import DEADLINE
from tests.support.wire import Wire


def test_java_commits_aborts_and_is_fenced(embedded_stores):
    with running_cluster(embedded_stores) as cluster, Wire(cluster.brokers[0].address) as wire:
        wire.create_topic("orders")
        artifacts = f"org.apache.kafka:kafka-clients:{KAFKA}", LOGGER
        command = java(artifacts, Path(__file__).with_name("Transacting.java"), cluster.bootstrap)
        done = subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.splitlines() == [
        "CompleteAbort at epoch 3",  # In the older protocol, the epoch would still be 0.
        "ProducerFencedException",
        "ProducerFencedException",
        "Ongoing",
        "open from 5",
        "InvalidTxnStateException",
        "[first, second] up to 6, committed 1",
    ]
