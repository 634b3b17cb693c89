"""Two tenants on one cluster with TLS and SCRAM."""

import asyncio
import ssl

import requests
from aiokafka import AIOKafkaProducer
from confluent_kafka import Consumer, KafkaError, Producer

from tests.support import duck, manifests
from tests.support.bodies import SECURE
from tests.support.kubernetes import run
from tests.support.live import PATIENCE
from tests.support.members import Confluent
from tests.support.orders import order, produce_orders
from tests.support.waiting import until

PLATFORM = {"clusterRef": {"name": "demo", "namespace": "platform"}}
EVERYTHING = [
    {"topic": "*", "operations": ["Read", "Write", "Describe"]},
    {"group": "*", "operations": ["Read", "Describe"]},
]


class Tenant:
    """Knows only what the operator put in its Secret. Its topic and group bear its name."""

    def __init__(self, space, folder):
        self.name = space.name
        space.ready(f"stream/{self.name}")
        space.ready("materializationpolicy/tables")
        login = space.values(space.ready("streamuser/app")["status"]["secretName"])
        self.bootstrap, self.login = (
            login["bootstrap.servers"],
            (login["username"], login["password"]),
        )
        self.ca_file = folder / f"{self.name}.crt"
        self.ca_file.write_text(login["ca.crt"])
        self.settings = {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": login["username"],
            "sasl.password": login["password"],
            "ssl.ca.location": str(self.ca_file),
        }

    def get(self, url):
        return requests.get(url, auth=self.login, verify=self.ca_file, timeout=60)

    async def produce_with_aiokafka(self, value):
        async with AIOKafkaProducer(
            bootstrap_servers=self.bootstrap,
            security_protocol="SASL_SSL",
            sasl_mechanism="SCRAM-SHA-512",
            sasl_plain_username=self.login[0],
            sasl_plain_password=self.login[1],
            ssl_context=ssl.create_default_context(cafile=self.ca_file),
            enable_idempotence=True,
        ) as producer:
            await producer.send_and_wait(self.name, value)

    def consume_with_kcat(self):
        file = self.ca_file.with_suffix(".conf")
        file.write_text("".join(f"{name}={value}\n" for name, value in self.settings.items()))
        return run(
            "kcat", "-F", file, "-C", "-t", self.name, "-e", "-q", "-m", 60
        ).stdout.splitlines()

    def refusal_to_write(self, topic):
        producer, errors = Producer(self.settings), []
        producer.produce(topic, b"{}", on_delivery=lambda error, _: errors.append(error))
        assert producer.flush(PATIENCE) == 0
        return errors[0].code()

    def refusal_to_read(self, group, topic):
        consumer = Consumer(self.settings | {"group.id": group, "auto.offset.reset": "earliest"})
        try:
            consumer.subscribe([topic])
            return consumer.poll(PATIENCE).error().code()
        finally:
            consumer.close()


def test_each_tenant_uses_its_own_topics_groups_and_tables_and_no_other(
    quickstart, new_namespace, tmp_path
):
    platform, spaces = new_namespace("platform"), [new_namespace(n) for n in ("shop", "finance")]
    for space in spaces:
        space.apply(
            manifests.user(access=EVERYTHING, **PLATFORM),
            manifests.baseline(**PLATFORM),
            manifests.stream(space.name, partitions=2, schema={"type": "JSON"}, **PLATFORM),
        )
    platform.apply(
        manifests.catalog(**PLATFORM),
        manifests.cluster(
            **quickstart.stores("s3://lake/tenants"),
            security=SECURE,
            allowedNamespaces=["shop", "finance"],
            compactor={"interval": "1s"},
        ),
        manifests.secret("s3", **quickstart.values("s3")),
        manifests.secret("db", uri=quickstart.new_database("tenants")),
    )
    iceberg = platform.ready("lsc/demo")["status"]["icebergUrl"]
    shop, finance = (Tenant(space, tmp_path) for space in spaces)
    values = sorted(order(number)[1] for number in range(101))

    def table_of(tenant):
        return f"{iceberg}/v1/namespaces/{tenant.name}/tables/{tenant.name}"

    def rows(tenant):
        answer = tenant.get(table_of(tenant))
        assert answer.status_code == 200, answer.text
        with duck.connect(s3=quickstart.s3) as db:
            table = duck.iceberg_scan(answer.json()["metadata-location"])
            return [
                number for (number,) in db.execute(f"SELECT id FROM {table} ORDER BY 1").fetchall()
            ]

    for tenant in (shop, finance):
        produce_orders(tenant.bootstrap, 100, tenant.settings, topic=tenant.name)
        asyncio.run(tenant.produce_with_aiokafka(order(100)[1]))
        assert sorted(map(str.encode, tenant.consume_with_kcat())) == values
        with Confluent(
            tenant.bootstrap, tenant.name, tenant.name, settings=tenant.settings
        ) as member:
            until(lambda: sorted(member.values) == values, timeout=PATIENCE)
        until(lambda: rows(tenant) == list(range(101)), timeout=PATIENCE, pause=1)  # noqa: B023

    for tenant, other in ((shop, finance), (finance, shop)):
        assert list(Producer(tenant.settings).list_topics(timeout=60).topics) == [tenant.name]
        assert (
            tenant.refusal_to_read(tenant.name, other.name) == KafkaError.TOPIC_AUTHORIZATION_FAILED
        )
        assert (
            tenant.refusal_to_read(other.name, tenant.name) == KafkaError.GROUP_AUTHORIZATION_FAILED
        )
        assert tenant.refusal_to_write(other.name) == KafkaError.TOPIC_AUTHORIZATION_FAILED
        assert tenant.get(f"{iceberg}/v1/namespaces").json()["namespaces"] == [[tenant.name]]
        assert tenant.get(table_of(other)).status_code in (403, 404)
    assert requests.get(table_of(shop), verify=shop.ca_file, timeout=60).status_code == 401

    pods, earlier = platform.pods(), platform.values("demo-lakestream-tls")["tls.crt"]
    platform.kubectl("delete", "secret", "demo-lakestream-tls")
    for ordinal in range(2):
        broker = f"demo-broker-{ordinal}.demo-broker.platform.svc", 9092
        until(
            lambda: ssl.get_server_certificate(broker, ca_certs=shop.ca_file) != earlier,  # noqa: B023
            timeout=PATIENCE,
            what="the new certificate",
            pause=1,
        )
    assert len(shop.consume_with_kcat()) == 101
    assert platform.pods() == pods
