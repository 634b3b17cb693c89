"""Two tenants on TLS and SCRAM, through real clients."""

import contextlib
import os
import subprocess

import aiokafka
import confluent_kafka
import duckdb
import kafka
import pytest
from confluent_kafka import KafkaError
from confluent_kafka.admin import AdminClient, NewTopic
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from pyiceberg.catalog.rest import RestCatalog
from pyiceberg.exceptions import NoSuchTableError, OAuthError

from lakestream.api.policy import MaterializationPolicy, TableCatalog, TableIdentifier
from lakestream.roles.compactor import running_compactor
from lakestream.roles.settings import CompactorSettings
from tests.support import duck
from tests.support.brokers import running_cluster
from tests.support.clients import consume, produce
from tests.support.members import Aiokafka, KafkaPython
from tests.support.programs import system_program
from tests.support.security import MECHANISM, password_of, user
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, eventually, until

TENANTS = ("shop", "bank")
both_ways = pytest.mark.parametrize(("own", "other"), [TENANTS, TENANTS[::-1]])


class Tenants:
    """Each has a user that may do anything, and a topic and a group named after it."""

    def __init__(self, cluster, authority):
        self.cluster, self.bootstrap, self.authority = cluster, cluster.bootstrap, authority
        self.url = f"https://127.0.0.1:{cluster.brokers[0].ports.http}"

    def login(self, tenant, password=None):
        return f"{tenant}.app", password or password_of(f"{tenant}.app")

    def librdkafka(self, tenant, password=None):
        name, password = self.login(tenant, password)
        return {
            "bootstrap.servers": self.bootstrap,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.authority.file),
            "sasl.mechanisms": MECHANISM,
            "sasl.username": name,
            "sasl.password": password,
        }

    def python(self, tenant):
        name, password = self.login(tenant)
        return {
            "security_protocol": "SASL_SSL",
            "ssl_context": self.authority.client_context(),
            "sasl_mechanism": MECHANISM,
            "sasl_plain_username": name,
            "sasl_plain_password": password,
        }

    def kcat(self, tenant, *arguments, password=None):
        settings = [f"-X{key}={value}" for key, value in self.librdkafka(tenant, password).items()]
        command = [system_program("kcat"), "-b", self.bootstrap, *settings, *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=2 * DEADLINE)

    def registry(self, tenant, password=None):
        return SchemaRegistryClient(
            {
                "url": f"{self.url}/registry",
                "ssl.ca.location": str(self.authority.file),
                "basic.auth.user.info": ":".join(self.login(tenant, password)),
                "timeout": DEADLINE,
            }
        )

    def catalog(self, tenant, password=None):
        return RestCatalog(
            "lake",
            uri=f"{self.url}/iceberg",
            ssl={"cabundle": str(self.authority.file)},
            credential=":".join(self.login(tenant, password)),
        )


@pytest.fixture(scope="module")
def tenants(tmp_path_factory, authority):
    stores = Stores.embedded(tmp_path_factory.mktemp("stores"))
    tls_dir = authority.issue_into(tmp_path_factory.mktemp("tls"))
    with (
        running_cluster(stores, authentication=True, tls_dir=tls_dir) as cluster,
        pytest.MonkeyPatch.context() as patch,
    ):
        # `requests` prefers these to the CA that it is given.
        for name in {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"} & set(os.environ):
            patch.delenv(name)
        tenants = Tenants(cluster, authority)
        for tenant in TENANTS:
            cluster.edit(lambda draft, name=f"{tenant}.app": draft.put_user(user(name)))
            settings = tenants.librdkafka(tenant)
            admin = AdminClient(settings)
            admin.create_topics([NewTopic(tenant, 1)])[tenant].result()
            produce(cluster.bootstrap, tenant, [f"of {tenant}".encode()], settings)
            read = consume(cluster.bootstrap, tenant, 1, settings | {"group.id": tenant})
            assert read == [f"of {tenant}".encode()]
        yield tenants


def first_error(settings, topic, group):
    consumer = confluent_kafka.Consumer(settings | {"group.id": group})
    with contextlib.closing(consumer):
        consumer.subscribe([topic])
        return until(lambda: (message := consumer.poll(0.1)) is not None and message.error()).code()


@both_ways
def test_confluent_kafka_sees_and_reaches_only_its_own(tenants, own, other):
    settings = tenants.librdkafka(own)
    admin = AdminClient(settings)
    assert set(admin.list_topics(timeout=DEADLINE).topics) == {own}

    def groups():
        listed = admin.list_consumer_groups(request_timeout=DEADLINE).result().valid
        return {group.group_id for group in listed} & set(TENANTS)

    assert until(groups) == {own}
    assert first_error(settings, other, own) == KafkaError.TOPIC_AUTHORIZATION_FAILED
    assert first_error(settings, own, other) == KafkaError.GROUP_AUTHORIZATION_FAILED
    with pytest.raises(confluent_kafka.KafkaException, match="TOPIC_AUTHORIZATION_FAILED"):
        admin.delete_topics([other])[other].result()


@pytest.mark.parametrize("library", [Aiokafka, KafkaPython])
def test_python_clients_log_in_and_consume(tenants, library):
    settings = tenants.python("shop")
    with library(
        tenants.bootstrap, f"shop-{library.__name__}", "shop", settings=settings
    ) as member:
        assert until(lambda: member.values) == [b"of shop"]


async def test_python_clients_are_refused_the_others_topic(tenants):
    settings = {"bootstrap_servers": tenants.bootstrap, **tenants.python("shop")}
    async with aiokafka.AIOKafkaProducer(**settings) as producer:
        with pytest.raises(aiokafka.errors.TopicAuthorizationFailedError):
            await producer.send_and_wait("bank", b"forged")
    with (
        contextlib.closing(kafka.KafkaProducer(**settings)) as producer,
        pytest.raises(kafka.errors.TopicAuthorizationFailedError),
    ):
        producer.send("bank", b"forged").get(DEADLINE)


def test_kcat_logs_in(tenants):
    patient = ("-m", str(DEADLINE))
    assert tenants.kcat("bank", *patient, "-C", "-q", "-e", "-t", "bank").stdout == "of bank\n"
    assert "Topic authorization failed" in tenants.kcat("bank", *patient, "-L", "-t", "shop").stdout


def test_a_failed_login_is_named_as_the_cause(tenants):
    errors = []
    producer = confluent_kafka.Producer(tenants.librdkafka("nobody"), error_cb=errors.append)
    until(lambda: producer.poll(0.1) and "wrong user name or password" in repr(errors))
    producer.close()


def test_the_registry_keeps_subjects_apart(tenants):
    def schema(tenant):
        return Schema(f'{{"type": "enum", "name": "{tenant}", "symbols": ["A"]}}', "AVRO")

    ids = {t: tenants.registry(t).register_schema(f"{t}.Kind", schema(t)) for t in TENANTS}
    shop = tenants.registry("shop")
    assert shop.get_subjects() == ["shop.Kind"]
    assert "shop" in shop.get_schema(ids["shop"]).schema_str
    for attempt in (
        lambda: shop.get_schema(ids["bank"]),
        lambda: shop.get_latest_version("bank.Kind"),
        lambda: shop.register_schema("bank.Kind", schema("bank")),
        lambda: shop.register_schema("bank-value", schema("shop")),
        lambda: shop.delete_subject("bank.Kind"),
    ):
        with pytest.raises(SchemaRegistryError) as refused:
            attempt()
        assert refused.value.http_status_code in (403, 404)
    assert tenants.registry("bank").get_versions("bank.Kind") == [1]
    with pytest.raises(SchemaRegistryError, match="valid user name and password"):
        tenants.registry("shop", "guess").get_subjects()


@pytest.mark.filterwarnings("ignore:.*OAuth2 server URI")
def test_iceberg_clients_log_in_and_read_only_their_own_tables(tenants):
    def add_tables(draft):
        draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
        for tenant in TENANTS:
            main = MaterializationPolicy("lake")
            more = MaterializationPolicy("lake", table_identifier=TableIdentifier(tenant, "more"))
            draft.update_stream(draft.topics[tenant], policy=main, additional={"more": more})

    async def materialize(engine):
        logs = [engine.catalog.current.topics[tenant].log_ids[0] for tenant in TENANTS]

        async def done():
            return all(b.materialized == 1 for b in (await engine.reader.bounds(logs)).values())

        async with running_compactor(engine, CompactorSettings(interval=0.05)):
            await eventually(done)

    tenants.cluster.edit(add_tables)
    tenants.cluster.brokers[0].run(materialize)

    catalog = tenants.catalog("shop")
    assert catalog.list_namespaces() == [("shop",)]
    assert catalog.load_table("shop.shop").scan().to_arrow()["payload"].to_pylist() == [b"of shop"]
    assert sorted(catalog.list_tables("shop")) == [("shop", "more"), ("shop", "shop")]
    assert len(catalog.load_table("shop.more").scan().to_arrow()) == 1
    for name in "bank.bank", "bank.more":
        with pytest.raises(NoSuchTableError):
            catalog.load_table(name)
    with pytest.raises(OAuthError, match="wrong user name or password"):
        tenants.catalog("shop", "guess")

    name, password = map(duck.literal, tenants.login("bank"))
    with duck.connect() as db:
        db.execute(f"SET ca_cert_file = {duck.literal(tenants.authority.file)}")
        db.execute(
            f"""ATTACH '' AS lake (TYPE iceberg, ENDPOINT {duck.literal(tenants.url + "/iceberg")},
            CLIENT_ID {name}, CLIENT_SECRET {password})"""
        )
        assert duck.rows(db, "SELECT payload FROM lake.bank.bank") == [{"payload": b"of bank"}]
        with pytest.raises(duckdb.CatalogException):
            db.execute("SELECT * FROM lake.shop.shop")
