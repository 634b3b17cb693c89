"""Two brokers on each kind of metadata store, and a connection to each."""

import pytest

from tests.support.brokers import running_cluster, unique
from tests.support.stores import Stores
from tests.support.wire import Wire


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def cluster(request, tmp_path_factory):
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    if request.param == "postgresql":
        stores = Stores(request.getfixturevalue("postgres").new_database(), stores.storage)
    with running_cluster(stores, options={"flush_interval": 0.01}) as cluster:
        yield cluster


@pytest.fixture
def a(cluster):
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


@pytest.fixture(params=[False, True], ids=["older", "kip-890"])
def joins(request):
    return request.param
