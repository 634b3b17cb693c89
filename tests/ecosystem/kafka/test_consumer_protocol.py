"""Apache Kafka's Java consumer, with `group.protocol=consumer` and without."""

import subprocess
from pathlib import Path

import pytest

from tests.support.apache_kafka import LOGGER
from tests.support.jvm import KAFKA, java
from tests.support.waiting import DEADLINE

pytestmark = pytest.mark.long


def test_a_group_rolls_to_the_consumer_protocol_and_back_and_reads_each_record_once(lakestream):
    artifacts = f"org.apache.kafka:kafka-clients:{KAFKA}", LOGGER
    command = java(artifacts, Path(__file__).with_name("Migrating.java"), lakestream.bootstrap)
    done = subprocess.run(command, capture_output=True, text=True, timeout=4 * DEADLINE)
    expected = ["Classic", *["Consumer"] * 7, "Classic", "doubled 0", "missing 0"]
    assert done.stdout.splitlines() == expected, done.stderr[-6000:]
