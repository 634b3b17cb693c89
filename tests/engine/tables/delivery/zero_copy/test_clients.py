"""What Kafka clients and readers of `/iceberg` meet on a stream with a zero-copy table."""

import asyncio

import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import NoSuchTableError

from lakestream.api.users import Operation, Rule, User, Verifier
from lakestream.roles.broker import running_broker
from lakestream.roles.settings import BrokerSettings
from tests.support.http_port import serving_http
from tests.support.waiting import free_port


async def test_a_client_cannot_turn_key_compaction_on(zero):
    def compact(topic):
        entry = ConfigEntry(
            "cleanup.policy", "compact", incremental_operation=AlterConfigOpType.SET
        )
        resource = ConfigResource("topic", topic, incremental_configs=[entry])
        admin = AdminClient({"bootstrap.servers": f"127.0.0.1:{port}"})
        admin.incremental_alter_configs([resource])[resource].result(60)

    await zero.declare_zero_copy()
    await zero.declare_zero_copy("copied", zeroCopy=False)
    port = free_port()
    async with running_broker(zero.engine, BrokerSettings(kafka_port=port, http_port=0)):
        await asyncio.to_thread(compact, "copied")
        with pytest.raises(KafkaException, match=r"cleanup\.policy .* has zeroCopy") as refused:
            await asyncio.to_thread(compact, "orders")
    assert refused.value.args[0].code() == KafkaError.INVALID_CONFIG
    assert "cleanup.policy" not in zero.stream().config


async def test_only_a_reader_of_the_topic_is_served_the_table(zero):
    def offsets(name):
        login = {"credential": f"{name}:pw", "oauth2-server-uri": f"{url}/iceberg/v1/oauth/tokens"}
        catalog = RestCatalog("lake", uri=f"{url}/iceberg", **login)
        return (
            catalog.load_table((zero.namespace, "orders")).scan().to_arrow()["offset"].to_pylist()
        )

    await zero.declare_zero_copy()
    await zero.add(0, 1)
    for name, operation in (("reader", Operation.READ), ("writer", Operation.WRITE)):
        rules, verifier = (Rule(topic="orders", operations=(operation,)),), Verifier.of(b"pw", name)
        user = User(name=name, namespace=zero.namespace, verifier=verifier, rules=rules)
        await zero.engine.catalog.edit(lambda draft, user=user: draft.put_user(user))
    async with serving_http(zero.engine, authentication=True) as url:
        assert await asyncio.to_thread(offsets, "reader") == [0, 1]
        with pytest.raises(NoSuchTableError):
            await asyncio.to_thread(offsets, "writer")
