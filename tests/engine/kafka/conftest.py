"""Brokers and connections for the tests of the Kafka ports."""

import contextlib

import pytest

from lakestream.kafka.limits import Limits
from tests.support.brokers import ThreadBroker, running_cluster, unique
from tests.support.stores import Stores
from tests.support.wire import Wire


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with running_cluster(Stores.embedded(tmp_path_factory.mktemp("stores"))) as cluster:
        yield cluster


@pytest.fixture
def a(cluster):
    """A connection to the first broker."""
    with Wire(cluster.brokers[0].address) as wire:
        yield wire


@pytest.fixture
def b(cluster):
    with Wire(cluster.brokers[1].address) as wire:
        yield wire


@pytest.fixture
def start(embedded_stores):
    """Starts a broker with the given limits. It returns a function that connects to it."""
    with contextlib.ExitStack() as stack:

        def start(settings=None, **limits):
            broker = ThreadBroker(embedded_stores, limits=Limits(**limits), **(settings or {}))
            stack.enter_context(broker)

            def connect():
                return stack.enter_context(Wire(broker.address))

            connect.broker = broker
            return connect

        yield start


@pytest.fixture
def topic(a):
    a.create_topic(name := unique(), partitions=3)
    return name
