import pytest

from lakestream.mirror import leader
from tests.support import templates
from tests.support.brokers import ThreadBroker
from tests.support.mirrors import Kafka, Target
from tests.support.stores import Stores


@pytest.fixture(autouse=True)
def _short_quiet(monkeypatch):
    monkeypatch.setattr(leader, "QUIET_SECONDS", 0.3)


@pytest.fixture
def new_stores(tmp_path_factory):
    def new():
        return Stores.embedded(tmp_path_factory.mktemp("stores"))

    return new


@pytest.fixture
def origin(new_stores):
    """The source's broker. Its cluster has another id than those made from the template."""
    with ThreadBroker(new_stores()) as broker:
        yield broker


@pytest.fixture
def source(origin):
    return Kafka(origin.address)


@pytest.fixture
def target(new_stores, sqlite_template, tmp_path):
    stores = new_stores()
    templates.copy_on_sqlite(sqlite_template, stores.metadata)
    with Target(stores, tmp_path) as broker:
        broker.add_replica()
        yield broker


@pytest.fixture
def here(target):
    return Kafka(target.address)
