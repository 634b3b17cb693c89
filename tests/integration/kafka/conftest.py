import pytest

from tests.support.brokers import running_cluster, unique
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
def topic(a):
    a.create_topic(name := unique(), partitions=3)
    return name
