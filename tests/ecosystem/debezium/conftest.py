"""Each file has one broker, and each test a lake on the same stores."""

import contextlib

import pytest

from tests.support.brokers import ThreadBroker
from tests.support.harnesses import iceberg
from tests.support.lake import Lake
from tests.support.stores import Stores


@pytest.fixture(scope="module")
def embedded_stores(tmp_path_factory):
    return Stores.embedded(tmp_path_factory.mktemp("stores"))


@pytest.fixture(scope="module")
def broker(embedded_stores):
    with ThreadBroker(embedded_stores) as running:
        yield running


@pytest.fixture
async def lake(request, embedded_engine, tmp_path):
    with contextlib.contextmanager(iceberg.harness)(request, tmp_path) as harness:
        async with Lake.open(embedded_engine, harness, tmp_path) as opened:
            await opened.engine.catalog.refresh()
            yield opened
