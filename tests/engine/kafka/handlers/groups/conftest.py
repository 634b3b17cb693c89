"""Brokers and names for the tests of the group APIs."""

import re

import pytest

from tests.support.brokers import running_cluster
from tests.support.stores import Stores


@pytest.fixture(scope="module")
def pair(postgres, tmp_path_factory):
    """Two brokers on PostgreSQL, where row locks are real."""
    url = postgres.new_database()
    stores = Stores(url, Stores.embedded(tmp_path_factory.mktemp("stores")).storage)
    with running_cluster(stores, count=2) as cluster:
        yield cluster
    postgres.drop_database(url)


@pytest.fixture
def name(request):
    """A name for this test's topic and group."""
    return re.sub(r"\W", "-", request.node.name)
