"""Which broker a client is sent to."""

from collections import Counter

import pytest

from lakestream.kafka import routing
from lakestream.kafka.routing import Node


@pytest.mark.parametrize(
    ("client_id", "zone"),
    [
        ("zone_id=eu-1a", "eu-1a"),
        ("app,zone_id=eu-1a,team=x", "eu-1a"),
        ("consumer-zone_id=eu-1a", "eu-1a"),
        ("app,zone_id=eu-1a-StreamThread-1-restore-consumer", "eu-1a"),
        ("app,zone_id=eu-1a-edge-admin", "eu-1a-edge"),
        ("zone_id=eu-1ab", None),
        ("app", None),
        ("zone_id=", None),
    ],
)
def test_the_zone_comes_from_the_client_id(client_id, zone):
    nodes = [Node(0, "host", 1, rack) for rack in (None, "eu-1a", "eu-1a-edge", "eu-1b")]
    assert routing.zone_of(client_id, nodes) == zone


def test_a_client_without_a_zone_is_not_sent_to_the_brokers_without_one():
    nodes = [Node(0, "a", 1, None), Node(1, "b", 1, "x")]
    assert routing.in_zone(nodes, None) == nodes


def test_leaders_are_spread_and_only_a_lost_brokers_partitions_move():
    before = routing.leaders("topic", 3000, (0, 1, 2))
    after = routing.leaders("topic", 3000, (0, 2))
    assert all(900 < count < 1100 for count in Counter(before).values())
    assert all(new == old for old, new in zip(before, after, strict=True) if old != 1)
