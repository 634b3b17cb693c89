"""A secured Apache Kafka moves in under load, while the mirror's replicas are killed."""

import contextlib
import itertools
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    NewPartitions,
    ResourcePatternType,
    ResourceType,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

from lakestream.api.mirrors import Mechanism
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.streams import Namespace
from tests.support import duck, jvm
from tests.support.apache_kafka import DISTRIBUTION, ApacheKafka
from tests.support.brokers import ThreadBroker
from tests.support.clients import CheckedProducer, produce
from tests.support.mirrors import Kafka, Target, avro, framed, register
from tests.support.roles import RoleProcess
from tests.support.stores import Stores
from tests.support.waiting import DEADLINE, free_port, until

pytestmark = [pytest.mark.long, pytest.mark.timeout(1200)]

PASSWORD = "s3cret-of-the-mirror"
TOPICS = "orders", "latest", "payments"
SLOW = 4 * DEADLINE
_SECURITY = "org.apache.kafka.common.security"


@pytest.fixture(scope="module")
def kafka(authority, tmp_path_factory):
    """Beside the tests' own port it has one for SASL and one for certificates, both with TLS."""
    store = tmp_path_factory.mktemp("kafka") / "server.pem"
    store.write_bytes(b"".join(reversed(authority.issue())))
    ports = {name: f"127.0.0.1:{free_port()}" for name in ("PLAINTEXT", "SASL_SSL", "SSL")}
    listeners = ",".join(f"{name}://{address}" for name, address in ports.items())
    controller, login = f"127.0.0.1:{free_port()}", "listener.name.sasl_ssl.{}.sasl.jaas.config"
    config = {
        "controller.quorum.voters": f"1@{controller}",
        "listeners": f"{listeners},CONTROLLER://{controller}",
        "advertised.listeners": listeners,
        "listener.security.protocol.map": ",".join(
            ["CONTROLLER:PLAINTEXT", *(f"{name}:{name}" for name in ports)]
        ),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": store,
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.file,
        "listener.name.ssl.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:^CN=(.*)$/$1/",
        "sasl.enabled.mechanisms": ",".join(Mechanism),
        login.format(
            "plain"
        ): f'{_SECURITY}.plain.PlainLoginModule required user_mirror="{PASSWORD}";',
        login.format("scram-sha-256"): f"{_SECURITY}.scram.ScramLoginModule required;",
        login.format("scram-sha-512"): f"{_SECURITY}.scram.ScramLoginModule required;",
        "connections.max.reauth.ms": 20_000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "log.cleaner.backoff.ms": 200,
        "log.retention.hours": -1,
    }
    with ApacheKafka(config) as server:
        server.ports, server.client = ports, Kafka(ports["PLAINTEXT"])
        admin = server.client.admin
        for mechanism in (ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512):
            info = ScramCredentialInfo(mechanism, 4096)
            user = UserScramCredentialUpsertion("mirror", info, PASSWORD.encode())
            admin.alter_user_scram_credentials([user])["mirror"].result(DEADLINE)
        rights = [
            (ResourceType.TOPIC, AclOperation.READ),
            (ResourceType.TOPIC, AclOperation.DESCRIBE_CONFIGS),
            (ResourceType.GROUP, AclOperation.DESCRIBE),
        ]
        whom, allow = (ResourcePatternType.LITERAL, "User:mirror", "*"), AclPermissionType.ALLOW
        for done in admin.create_acls(
            [AclBinding(k, "*", *whom, o, allow) for k, o in rights]
        ).values():
            done.result(DEADLINE)
        yield server


class Load:
    """Writes to the three topics, and aborts every third transaction."""

    def __init__(self, address, registry_url):
        self.address, self.registry_url = address, registry_url
        self.rounds, self.orders, self.stopping = 0, [], threading.Event()

    def run(self):
        plain = CheckedProducer(
            self.address, {"enable.idempotence": True, "compression.type": "lz4"}
        )
        paying = CheckedProducer(self.address, {"transactional.id": "payer"})
        paying.client.init_transactions(DEADLINE)
        numbers = itertools.count()
        while not self.stopping.wait(0.02):
            if self.rounds in (0, 150):
                schema = avro("Order", "id", *(["extra"] if self.rounds else []))
                schema_id = register(self.registry_url, "orders-value", schema)
            paying.client.begin_transaction()
            for n in itertools.islice(numbers, 50):
                value, headers = framed(schema_id, schema, id=n, extra=1), [("n", b"%d" % n)]
                plain.send("orders", value, key=b"%d" % n, headers=headers)
                plain.send("latest", b"%d" % n if n % 11 else None, key=b"%d" % (n % 500))
                paying.send("payments", b"%d" % n, key=b"%d" % n)
                self.orders.append(n)
            paying.flush()
            end = (
                paying.client.commit_transaction
                if self.rounds % 3
                else paying.client.abort_transaction
            )
            end(DEADLINE)
            self.rounds += 1
        plain.flush()

    def goes_on(self, rounds):
        wanted = self.rounds + rounds
        until(lambda: self.rounds >= wanted, timeout=SLOW)


@contextlib.contextmanager
def java_member(address, protocol, file):
    """Yields a function that gives what it has read. It commits and leaves at the end."""
    source = Path(__file__).with_name("Reader.java")
    quiet = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
    command = jvm.java(DISTRIBUTION, quiet, source, address, protocol, *TOPICS)

    def read():
        lines = file.read_text().split("\n")[:-1]
        return [(topic, int(p), int(offset)) for topic, p, offset in map(str.split, lines)]

    with (
        file.open("w") as out,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=out) as member,
    ):
        yield read
    assert member.returncode == 0


def test_a_group_changes_only_its_address_and_the_table_is_exact(
    kafka, authority, server_stores, tmp_path
):
    source = kafka.client
    source.create("orders", 3)
    source.create("payments", 2)
    eager = {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.01"}
    source.create("latest", 2, {"cleanup.policy": "compact", **eager})
    secrets = {"username": "mirror", "password": PASSWORD, "ca.crt": authority.file.read_text()}
    settings = {"MIRROR_SECRETS": tmp_path, "INTERVAL": "1s"}
    with (
        ThreadBroker(Stores.embedded(tmp_path / "registry")) as registry,
        Target(server_stores, tmp_path) as target,
        RoleProcess("compactor", server_stores, INTERVAL="2s"),
        RoleProcess("mirror", server_stores, **settings) as first,
        RoleProcess("mirror", server_stores, **settings) as second,
        ThreadPoolExecutor(1) as pool,
        contextlib.ExitStack() as stack,
    ):
        load = Load(source.address, registry.url)
        loading = pool.submit(load.run)
        stack.callback(load.stopping.set)
        load.goes_on(60)
        until(lambda: source.records("latest")[0][1] > 0, what="the cleaner to leave gaps")

        def declare(draft):
            draft.put_table_catalog(TableCatalog("lake", "ICEBERG"))
            policy = MaterializationPolicy(catalog_ref="lake")
            draft.put_namespace(Namespace("default", materialization=policy))

        target.edit(declare)
        secure = {"tls": True, "mechanism": Mechanism.SCRAM_SHA_512}
        with_registry = secure | {"registry_url": f"{registry.url}/registry"}
        target.mirror(kafka.ports["SASL_SSL"], *TOPICS, secrets=secrets, source=with_registry)
        with java_member(source.address, "consumer", tmp_path / "before") as read_before:
            until(read_before, timeout=SLOW)
            for replica in (first, second, first):
                until(
                    lambda r=replica: r.metric("lakestream_mirror_copied_records_total"),
                    timeout=SLOW,
                )
                with replica.down():  # With SIGKILL.
                    load.goes_on(30)
            source.admin.create_partitions([NewPartitions("orders", 5)])["orders"].result(DEADLINE)
            load.goes_on(30)
            load.stopping.set()
            loading.result()
            target.change(promote=("*",))
            for topic in TOPICS:
                target.topic(topic, "Promoting", "the members of group app to stop", timeout=SLOW)
        # The group is behind at the move, also in partitions that it has never read.
        schema = avro("Order", "id", "extra")
        schema_id, left = register(registry.url, "orders-value", schema), range(-500, 0)
        values = [framed(schema_id, schema, id=n, extra=1) for n in left]
        for partition in range(5):
            produce(source.address, "orders", values[partition::5], partition=partition)
        for topic in TOPICS:
            target.topic(topic, "Promoted", timeout=SLOW, missed=0, grown_after_promotion=0)

        here = Kafka(target.address)
        for topic in ("orders", "payments"):
            assert here.records(topic) == source.records(topic)
        theirs, ours = source.records("latest"), here.records("latest")
        assert {r[3]: r for r in ours} == {r[3]: r for r in theirs}
        assert len(source.records("payments")) == 50 * (load.rounds - (load.rounds + 2) // 3)
        assert target.stream("orders").config["retention.ms"] == "-1"
        assert here.committed("app") == source.committed("app")

        produce(target.address, "orders", [framed(schema_id, schema, id=-501, extra=1)])
        places = {(topic, *r[:2]) for topic in TOPICS for r in here.records(topic)}
        with java_member(target.address, "consumer", tmp_path / "after") as read_after:
            until(lambda: places <= {*read_before(), *read_after()}, timeout=SLOW)
        assert max(Counter(read_before() + read_after()).values()) == 1
        assert len(read_after()) >= 501

        def table():
            db = duck.attach(duck.connect(s3=server_stores.environment), f"{target.url}/iceberg")
            rows = db.execute(
                'SELECT id, __partition, __offset FROM lake."default".orders'
            ).fetchall()
            assert sorted(row[0] for row in rows) == [*range(-501, 0), *load.orders]
            assert {("orders", *row[1:]) for row in rows} == {p for p in places if p[0] == "orders"}
            count = db.execute('SELECT count(*) FROM lake."default".payments').fetchone()
            return count == (sum(place[0] == "payments" for place in places),)

        until(table, timeout=SLOW, pause=1)
        assert PASSWORD not in first.log() + second.log()
        assert "Traceback" not in first.log() + second.log()


@pytest.mark.parametrize("login", [Mechanism.PLAIN, Mechanism.SCRAM_SHA_256, "certificate"])
def test_each_other_login(kafka, authority, embedded_stores, tmp_path, login):
    topic = kafka.client.create()
    produce(kafka.client.address, topic, [b"1"])
    trust = {"ca.crt": authority.file.read_text()}
    if login == "certificate":
        own = dict(
            zip(("tls.crt", "tls.key"), map(bytes.decode, authority.issue("mirror")), strict=True)
        )
        address, source, wrong, says = kafka.ports["SSL"], {}, {}, "tls"
    else:
        own = {"username": "mirror", "password": PASSWORD}
        address, source = kafka.ports["SASL_SSL"], {"mechanism": login}
        wrong, says = own | {"password": "wrong"}, "the username or the password is wrong"
    with Target(embedded_stores, tmp_path) as target:
        target.add_replica()
        target.mirror(address, topic)
        target.says("tls")
        target.mirror(address, topic, secrets=trust | wrong, source=source | {"tls": True})
        target.says(says)
        target.mirror(address, topic, secrets=trust | own, source=source | {"tls": True})
        target.reaches(topic, 1)


def test_copying_goes_on_under_a_new_leader_epoch(kafka, embedded_stores, tmp_path):
    source = kafka.client
    produce(source.address, topic := source.create(), [b"1"])
    with Target(embedded_stores, tmp_path) as target:
        target.add_replica()
        target.mirror(source.address, topic)
        target.reaches(topic, 1)
        with kafka.down():
            target.says("cannot be reached")
        produce(source.address, topic, [b"2"])
        target.reaches(topic, 2)
        target.topic(topic, lag=0)
        assert Kafka(target.address).records(topic) == source.records(topic)
