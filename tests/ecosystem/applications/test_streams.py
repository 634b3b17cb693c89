"""Kafka Streams with `exactly_once_v2`: a join, a repartition and a windowed count."""

import time
from collections import Counter
from pathlib import Path

from tests.ecosystem.applications.rig import QUIET, Program, by_key, numbered
from tests.support.apache_kafka import LOGGER
from tests.support.jvm import KAFKA, java

REGIONS = {numbered(number)[0]: f"region-{number % 5}" for number in range(16)}


def test_each_order_is_joined_and_counted_once(brokers, tmp_path):
    start = int(time.time()) * 1000

    def time_of(order):
        return start + 10 * order

    brokers.create("orders", "regions", "joined", "counts")
    with brokers.producer() as producer:
        for key, region in REGIONS.items():
            producer.send("regions", region, key=key, timestamp=start - 1)
    artifacts = f"org.apache.kafka:kafka-streams:{KAFKA}", LOGGER
    command = java(artifacts, QUIET, Path(__file__).with_name("Joining.java"), brokers.bootstrap)
    with Program(command, tmp_path) as streams:
        with brokers.fed("orders", timestamp=time_of) as orders:
            brokers.kill_each(streams, "counts", in_transaction=True)

        def counted():
            return {window: int(count) for window, count in brokers.read("counts")}

        streams.wait_for(lambda: sum(counted().values()) >= len(orders), "the last count")
        streams.finish()

    joined = [(key, f"{REGIONS[key]} {order}") for key, order in orders]
    assert by_key(brokers.read("joined")) == by_key(joined)
    windows = (f"{REGIONS[key]} {time_of(int(order)) // 1000 * 1000}" for key, order in orders)
    assert counted() == Counter(windows)
    for counts in by_key(brokers.read("counts")).values():
        assert counts == sorted(set(counts), key=int)
