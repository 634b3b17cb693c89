import pytest

from tests.support.apache_kafka import ApacheKafka
from tests.support.brokers import running_cluster
from tests.support.stores import Stores


@pytest.fixture(scope="module")
def lakestream(tmp_path_factory):
    with running_cluster(Stores.embedded(tmp_path_factory.mktemp("stores"))) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def apache_kafka():
    with ApacheKafka() as kafka:
        yield kafka


@pytest.fixture(
    scope="module", params=["lakestream", pytest.param("apache_kafka", marks=pytest.mark.long)]
)
def bootstrap(request):
    """Our brokers, then Kafka's own: what the test expects is what Kafka does."""
    return request.getfixturevalue(request.param).bootstrap
