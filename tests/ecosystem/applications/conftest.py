import pytest

from tests.ecosystem.applications.rig import Brokers


@pytest.fixture
def brokers(server_stores):
    with Brokers(server_stores) as running:
        yield running
