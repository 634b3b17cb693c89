"""What a tenant sees of another's topics, over TLS."""

import pytest

from lakestream.api.users import Operation
from lakestream.kafka.wire.errors import Code
from tests.support.batches import client_batch, client_records
from tests.support.brokers import running_cluster
from tests.support.security import Authority, log_in, user
from tests.support.stores import Stores
from tests.support.wire import Wire, fetch_fields, produce_fields

RECORDS = client_batch([(1, None, b"v", ())])


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, authority):
    folder = tmp_path_factory.mktemp("stores")
    settings = {"authentication": True, "tls_dir": authority.issue_into(folder / "tls")}

    def declare(draft):
        for name in ("shop.app", "bank.app"):
            draft.put_user(user(name))
        draft.create_topic("shop", "orders")
        draft.create_topic("bank", "accounts")
        draft.create_topic("bank", "rates", grants={"shop": (Operation.READ,)})

    with running_cluster(Stores.embedded(folder), count=1, external_port=0, **settings) as cluster:
        cluster.edit(declare)
        yield cluster


@pytest.fixture
def shop(cluster, authority):
    with Wire(cluster.bootstrap, tls=authority.client_context()) as wire:
        yield log_in(wire, "shop.app")


@pytest.fixture
def ids(cluster, authority):
    with Wire(cluster.bootstrap, tls=authority.client_context()) as wire:
        topics = log_in(wire, "bank.app").call("Metadata", 12, topics=None).topics
    return {topic.name: topic.topic_id for topic in topics}


def test_listings_hold_only_what_the_user_may_describe(shop):
    listed = shop.call("Metadata", 12, topics=None, include_topic_authorized_operations=True).topics
    operations = {topic.name: topic.topic_authorized_operations for topic in listed}
    assert operations == {"orders": 0b1101_1111_1000, "rates": 0b0101_0000_1000}
    for asked in (None, [{"topic": name, "partitions": [0]} for name in ("accounts", *operations)]):
        (folder,) = shop.call("DescribeLogDirs", 4, topics=asked).results
        assert {topic.name for topic in folder.topics} == {"orders", "rates"}


def test_a_hidden_topics_id_looks_like_one_that_does_not_exist(shop, ids):
    def answers(topic_id):
        produce = produce_fields("", RECORDS)
        produce["topic_data"][0]["topic_id"] = topic_id
        replies = [
            shop.call("Metadata", 12, topics=[{"topic_id": topic_id, "name": None}]).topics[0],
            shop.call("DeleteTopics", 6, topics=[{"topic_id": topic_id}]).responses[0],
            shop.call("Fetch", 16, **fetch_fields(topic_id, {0: 0})).responses[0].partitions[0],
            shop.call("Produce", 13, **produce).responses[0].partition_responses[0],
        ]
        assert {reply.error_code for reply in replies} == {Code.UNKNOWN_TOPIC_ID}
        shown = ("name", "error_message", "partitions", "high_watermark")
        return [[getattr(reply, field, None) for field in shown] for reply in replies]

    assert answers(ids["accounts"]) == answers(b"sixteen bytes id")


def test_a_grant_allows_its_operations_only_also_by_id(shop, ids):
    fetched = shop.call("Fetch", 16, **fetch_fields(ids["rates"], {0: 0}))
    assert fetched.responses[0].partitions[0].error_code == Code.NONE
    deleted = shop.call("DeleteTopics", 6, topics=[{"topic_id": ids["rates"]}]).responses[0]
    assert deleted.error_code == Code.TOPIC_AUTHORIZATION_FAILED
    assert shop.produce("rates", RECORDS).error_code == Code.TOPIC_AUTHORIZATION_FAILED
    assert shop.fetch("accounts", 0).error_code == Code.TOPIC_AUTHORIZATION_FAILED


def test_large_batches_cross_tls_into_the_creators_namespace(cluster, shop):
    shop.create_topic("large", config={"max.message.bytes": 2**23})
    assert cluster.edit(lambda draft: draft.topics["large"].namespace) == "shop"
    value = bytes(range(256)) * 30_000
    assert shop.produce("large", client_batch([(1, None, value, ())])).base_offset == 0
    assert client_records(shop.fetch("large", 0).records)[0][3] == value
    assert shop.call("DeleteTopics", 5, topic_names=["large"]).responses[0].error_code == 0


def test_both_ports_want_tls_and_a_login(cluster, authority):
    for address in (cluster.bootstrap, f"127.0.0.1:{cluster.brokers[0].ports.external}"):
        with Wire(address) as plain, pytest.raises(ConnectionError):
            plain.call("ApiVersions", 0)
        with Wire(address, tls=authority.client_context()) as anonymous:
            assert anonymous.call("ApiVersions", 0).error_code == Code.NONE
            with pytest.raises(ConnectionError):
                anonymous.call("Metadata", 1, topics=None)
