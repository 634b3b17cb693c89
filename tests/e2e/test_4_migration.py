"""An embedded cluster moves into the quickstart's, as docs/guides/migration.md says."""

import contextlib
import json

import requests
from confluent_kafka import Consumer, Producer, TopicPartition

from tests.support import manifests
from tests.support.bodies import SECURE
from tests.support.live import PATIENCE
from tests.support.manual import blocks
from tests.support.members import Confluent
from tests.support.orders import assert_replays, assert_table_has, produce_orders
from tests.support.waiting import until

PAGE = manifests.ROOT / "docs/guides/migration.md"
ACCESS = [
    {"topic": "visits", "operations": ["Read", "Write"]},
    {"group": "counter", "operations": ["Read"]},
]
SCHEMA = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]}


def resources(**reference):
    """What the tenant keeps in its three files."""
    common = {"namespace": "starter", "clusterRef": reference}
    return {
        "streams.yaml": manifests.stream("visits", partitions=2, schema={"type": "JSON"}, **common),
        "users.yaml": manifests.user(access=ACCESS, username="counter-app", **common),
        "policies.yaml": manifests.baseline(**common),
    }


def test_an_embedded_cluster_grows_into_a_full_one(quickstart, new_namespace, reader, tmp_path):
    heading = "From an embedded cluster to a full one"
    admit, log_in, start, promote, move, tidy = blocks(PAGE, "sh", heading)
    starter = new_namespace("starter")
    starter.apply(
        manifests.cluster("small", security=SECURE),
        manifests.catalog(clusterRef={"name": "small"}),
        *resources(name="small").values(),
    )
    starter.ready("stream/visits")
    starter.ready("streamuser/app")
    login = starter.values("app-lakestream")
    (ca_file := tmp_path / "ca.crt").write_text(login["ca.crt"])
    old = login["bootstrap.servers"]
    secure = {
        "security.protocol": "SASL_SSL",
        "sasl.mechanism": "SCRAM-SHA-512",
        "sasl.username": "counter-app",
        "sasl.password": login["password"],
        "ssl.ca.location": str(ca_file),
    }
    registered = requests.post(
        "https://small-kafka.starter.svc:8080/registry/subjects/visits-key/versions",
        json={"schema": json.dumps(SCHEMA)},
        auth=("counter-app", login["password"]),
        verify=ca_file,
        timeout=60,
    )
    assert registered.ok, registered.text
    sent = produce_orders(old, 500, secure, topic="visits")

    for step in (admit, log_in, start):
        reader.type(step)
    producer, errors = Producer({"bootstrap.servers": quickstart.bootstrap}), []
    producer.produce("visits", b"too early", on_delivery=lambda error, _: errors.append(error))
    assert producer.flush(PATIENCE) == 0
    assert errors[0] is not None

    sent |= produce_orders(old, 500, secure, topic="visits", first=500)
    group = {"bootstrap.servers": old, "group.id": "counter", **secure}
    with contextlib.closing(Consumer(group)) as consumer:
        offsets = [TopicPartition("visits", 0, 170), TopicPartition("visits", 1, 420)]
        consumer.commit(offsets=offsets, asynchronous=False)

    reader.type(promote)
    (topic,) = quickstart.get("streammirror/from-small")["status"]["topics"]
    assert (topic["name"], topic["state"], topic["lag"]) == ("visits", "Promoted", 0)
    for name, body in resources(name="demo", namespace=quickstart.name).items():
        (tmp_path / name).write_text(manifests.as_yaml(body))
    reader.type(f"cd {tmp_path}\n{move}")
    new = starter.values("app-lakestream")["bootstrap.servers"]
    assert new == quickstart.bootstrap
    sent |= produce_orders(new, 100, topic="visits", first=1000)
    reader.type(tidy)

    assert len(sent) == 1100
    assert_replays(new, sent, topic="visits", timeout=PATIENCE)
    unread = sorted(
        value for (p, offset), (_, value) in sent.items() if offset >= offsets[p].offset
    )
    with Confluent(new, "counter", "visits") as member:
        until(lambda: sorted(member.values) == unread, timeout=PATIENCE)
    status = quickstart.get("lsc/demo")["status"]
    found = requests.get(
        f"{status['schemaRegistryUrl']}/schemas/ids/{registered.json()['id']}", timeout=60
    )
    assert json.loads(found.json()["schema"]) == SCHEMA
    assert_table_has(
        status["icebergUrl"], sent, quickstart.s3, table="starter.visits", timeout=PATIENCE
    )
    quickstart.kubectl(
        "wait", "--for=delete", "deployment/demo-mirror-from-small", f"--timeout={PATIENCE}s"
    )
