"""Java's clients through TLS, SCRAM and the external listener, under a user's rules."""

import asyncio
import re
from pathlib import Path

import pytest

from lakestream.api.users import Operation, Rule
from tests.ecosystem.applications.rig import QUIET, Brokers, Program, by_key
from tests.support.apache_kafka import LOGGER
from tests.support.jvm import KAFKA, java
from tests.support.security import MECHANISM, log_in, password_of, user
from tests.support.waiting import free_port
from tests.support.wire import Wire

pytestmark = pytest.mark.long
OWNER, COPIER, PASSWORD = "shop.owner", "shop.copier", "the copier's password"
RULES = (
    Rule((Operation.READ,), topic="orders"),
    Rule((Operation.WRITE,), topic="copies"),
    Rule((Operation.READ,), group="copier"),
    Rule((Operation.WRITE,), transactional_id="copier-*"),
)


async def add_users(stores):
    async with stores.open() as engine:
        for each in (user(OWNER), user(COPIER, RULES, PASSWORD)):
            await engine.catalog.edit(lambda draft, each=each: draft.put_user(each))


def test_transactions_and_the_consumer_protocol(server_stores, authority, tmp_path):
    asyncio.run(add_users(server_stores))
    external = f"127.0.0.1:{(port := free_port())}"
    as_owner = {
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": str(authority.file),
        "sasl.mechanisms": MECHANISM,
        "sasl.username": OWNER,
        "sasl.password": password_of(OWNER),
    }
    (tmp_path / "client.properties").write_text(f"""
        bootstrap.servers={external}
        security.protocol=SASL_SSL
        ssl.truststore.type=PEM
        ssl.truststore.location={authority.file}
        sasl.mechanism={MECHANISM}
        sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\
            username="{COPIER}" password="{PASSWORD}";
    """)
    secured = Brokers(
        server_stores,
        count=1,
        log_in=lambda address: log_in(Wire(address, tls=authority.client_context()), OWNER),
        settings=as_owner,
        TLS_DIR=authority.issue_into(tmp_path / "tls"),
        AUTHENTICATION=MECHANISM,
        EXTERNAL_PORT=port,
        EXTERNAL_ADDRESS=external,
    )
    artifacts = f"org.apache.kafka:kafka-clients:{KAFKA}", LOGGER
    command = java(artifacts, QUIET, Path(__file__).with_name("Guarded.java"))
    with secured as brokers:
        brokers.create("orders", "copies", "secrets")
        with Program(command, tmp_path) as copier:
            with brokers.fed("orders") as orders:
                copier.wait_for(lambda: brokers.read("copies"), "the first copy")
                brokers.kill_each(copier, "copies", in_transaction=True)
            copier.wait_for(lambda: set(brokers.read("copies")) >= set(orders), "the last copy")
            with brokers.connect() as wire:
                [group] = wire.call("ConsumerGroupDescribe", 1, group_ids=["copier"]).groups
            copier.finish()
        assert by_key(brokers.read("copies")) == by_key(orders)
    assert len(group.members) == 1
    assert re.findall(r"(?m)^refused: (\w+)AuthorizationException", copier.log()) == [
        *("TransactionalId", "Group", "Topic", "Topic")
    ]
