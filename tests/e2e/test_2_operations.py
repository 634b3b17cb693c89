"""What a platform team does to a running cluster."""

import contextlib
import itertools
import secrets
import threading

from confluent_kafka import Producer

from tests.support import manifests
from tests.support.kubernetes import CHART, SYSTEM, run
from tests.support.live import PATIENCE
from tests.support.members import Confluent
from tests.support.orders import assert_replays, produce_orders
from tests.support.waiting import until

HERE = {"clusterRef": {"name": "demo"}}


@contextlib.contextmanager
def producing(bootstrap, topic):
    """Yields the values that have been acknowledged. Every value that was sent must be."""
    settings = {"enable.idempotence": True, "message.timeout.ms": 0, "linger.ms": 20}
    producer = Producer({"bootstrap.servers": bootstrap, **settings})
    acknowledged, failures, stop = [], [], threading.Event()

    def delivered(error, message):
        (failures if error else acknowledged).append(error or message.value())

    def send():
        for number in itertools.count():
            if stop.wait(0.02):
                return
            producer.produce(topic, b"%d" % number, b"%d" % number, on_delivery=delivered)
            producer.poll(0)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield acknowledged
    finally:
        stop.set()
        thread.join()
    assert producer.flush(PATIENCE) == 0
    assert failures == []


def test_scaling_rotating_and_upgrading_under_load_loses_and_doubles_nothing(quickstart):
    no_table = manifests.policy("load", enabled=False, **HERE)
    quickstart.apply(no_table, manifests.stream("load", partitions=6, **HERE))
    quickstart.ready("stream/load")
    patient = {"session.timeout.ms": PATIENCE * 1000, "max.poll.interval.ms": PATIENCE * 2000}

    def scale(count):
        before = quickstart.pods()
        quickstart.kubectl("scale", "lsc/demo", f"--replicas={count}")
        assert quickstart.ready("lsc/demo")["status"]["readyReplicas"] == count
        assert quickstart.pods()["demo-broker-0"] == before["demo-broker-0"]

    def rotate():
        before, old = quickstart.pods(), quickstart.values("demo-db-app")
        password = secrets.token_hex(16)
        quickstart.sql(f"ALTER ROLE lakestream PASSWORD '{password}'")
        uri = old["uri"].replace(old["password"], password)
        quickstart.apply(manifests.secret("demo-db-app", password=password, uri=uri))
        quickstart.replaced(before)

    def upgrade():
        before = quickstart.pods()
        where = ("--kube-context", quickstart.context, "--namespace", SYSTEM)
        # Another spelling of the same image, which the pods follow as they would a new version.
        values = ("--reuse-values", "--set", "image.repository=library/lakestream")
        run("helm", "upgrade", "lakestream-operator", CHART, *where, *values, "--wait")
        quickstart.replaced(before)

    with (
        Confluent(quickstart.bootstrap, "load", "load", settings=patient) as one,
        Confluent(quickstart.bootstrap, "load", "load", settings=patient) as other,
    ):

        def have_read(count):
            until(lambda: len(one.values) + len(other.values) >= count, timeout=PATIENCE)

        until(lambda: len(one.partitions) == len(other.partitions) == 3, timeout=PATIENCE)
        with producing(quickstart.bootstrap, "load") as acknowledged:
            for step in (lambda: scale(4), lambda: scale(1), rotate, upgrade, lambda: scale(2)):
                step()
                have_read(len(acknowledged) + 20)
        have_read(len(acknowledged))
    assert sorted(map(int, one.values + other.values)) == list(range(len(acknowledged)))


def test_brokers_know_their_zone_and_keep_serving_while_the_operator_is_down(quickstart, system):
    (node,) = quickstart.get("nodes")["items"]
    zone = node["metadata"]["labels"].get("topology.kubernetes.io/zone", "")
    told = quickstart.kubectl("exec", "demo-broker-0", "--", "printenv", "LAKESTREAM_ZONE")
    assert told.strip() == zone

    quickstart.apply(manifests.stream("alone", **HERE))
    quickstart.ready("stream/alone")
    before = quickstart.pods()
    system.kubectl("scale", "deployment/lakestream-operator", "--replicas=0")
    try:
        until(lambda: not system.get("pods")["items"], timeout=PATIENCE, pause=1)
        quickstart.kubectl("delete", "pod", "demo-broker-1")
        sent = produce_orders(quickstart.bootstrap, 100, topic="alone")
        until(lambda: "demo-broker-1" in quickstart.pods(), timeout=PATIENCE, pause=1)
        quickstart.kubectl(
            "wait", "--for=condition=Ready", "pod/demo-broker-1", f"--timeout={PATIENCE}s"
        )
        assert_replays(quickstart.bootstrap, sent, topic="alone")
        after = quickstart.pods()
    finally:
        system.kubectl("scale", "deployment/lakestream-operator", "--replicas=2")
    quickstart.apply(manifests.stream("alone", partitions=2, **HERE))
    quickstart.ready("stream/alone")
    assert quickstart.pods() == after != before


def test_a_wrong_password_bucket_or_image_shows_in_words(quickstart, new_namespace):
    space, uri = new_namespace("wrong"), quickstart.new_database("wrong")
    spec = quickstart.stores("s3://late") | {
        "broker": {"replicas": 1},
        "compactor": {"replicas": 0},
    }
    space.apply(
        manifests.secret("s3", **quickstart.values("s3")),
        manifests.secret("db", uri=uri.replace("@", "marker@")),
        manifests.cluster(**spec),
    )
    space.says("lsc/demo", "NoSuchBucket")
    quickstart.s3_client().create_bucket(Bucket="late")
    space.says("lsc/demo", "password authentication failed")
    assert "marker" not in space.kubectl("get", "lsc,events,pods", "-o", "json") + space.describe()
    space.apply(manifests.cluster(**spec, image="Not an image"))
    space.says("lsc/demo", "cannot get image Not an image")


def test_a_cluster_under_any_user_id_is_corrected_repointed_and_replaced(quickstart, new_namespace):
    space, uri = new_namespace("moving"), quickstart.new_database("moving")
    quickstart.s3_client().create_bucket(Bucket="moving")
    # As OpenShift assigns it: an id that the image does not know, in the root group.
    user = {"runAsUser": 1000680000, "runAsGroup": 0, "runAsNonRoot": True}
    pod = {"securityContext": user | {"seccompProfile": {"type": "RuntimeDefault"}}}
    roles = {"broker": {"replicas": 1, "pod": pod}, "compactor": {"pod": pod}, "gc": {"pod": pod}}
    spec = quickstart.stores("s3://moving/right") | roles
    space.apply(
        manifests.secret("s3", **quickstart.values("s3")),
        manifests.secret("db", uri=uri),
        manifests.cluster(**quickstart.stores("s3://moving/wrnog") | roles),
        manifests.stream(**HERE),
    )
    space.ready("lsc/demo")
    space.apply(manifests.cluster(**spec))
    bootstrap = space.ready("lsc/demo")["status"]["bootstrapServers"]
    assert space.kubectl("exec", "demo-broker-0", "--", "id", "-u").strip() == "1000680000"
    sent = produce_orders(bootstrap, 100)

    # Another name of the same server, which the operator cannot tell from a restored copy.
    def stamps():
        pods = space.get("pods")["items"]
        running = (pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running"))
        return {pod["metadata"]["annotations"]["lakestream.io/stores"] for pod in running}

    seen = [stamps()]
    space.apply(manifests.secret("db", uri=uri.replace(".svc", ".svc.cluster.local")))
    until(lambda: seen.append(stamps()) or seen[-1] - seen[0], timeout=PATIENCE, pause=0.2)
    assert max(map(len, seen)) == 1
    space.ready("lsc/demo")

    space.kubectl("delete", "lsc/demo")
    space.apply(manifests.cluster(**spec))
    space.ready("lsc/demo")

    space.apply(manifests.cluster("heir", **spec, takeOverFrom="moving/demo"))
    space.says("lsc/heir", "in use by LakestreamCluster moving/demo")
    space.kubectl("delete", "lsc/demo")
    assert_replays(space.ready("lsc/heir")["status"]["bootstrapServers"], sent, timeout=PATIENCE)


def test_an_embedded_cluster_keeps_its_data_when_recreated_and_its_namespace_can_go(new_namespace):
    space = new_namespace("embedded")
    cluster = manifests.cluster(compactor={"interval": "1s"})
    space.apply(
        manifests.stream(schema={"type": "JSON"}, deletionPolicy="Delete", **HERE),
        manifests.baseline(**HERE),
        manifests.catalog(**HERE),
        cluster,
    )
    bootstrap = space.ready("lsc/demo")["status"]["bootstrapServers"]
    space.ready("stream/orders")
    sent = produce_orders(bootstrap, 1000)

    space.kubectl("delete", "lsc/demo")
    left = ("get", "pods,services,secrets,statefulsets", "-o", "name")
    until(lambda: not space.kubectl(*left), timeout=PATIENCE, what="the children to go", pause=1)
    space.apply(cluster)
    space.ready("lsc/demo")
    assert_replays(bootstrap, sent, timeout=PATIENCE)
    space.wait(
        "stream/orders",
        lambda body: body["status"].get("records", {}).get("materialized") == 1000,
        "to fill its table",
    )
    space.kubectl("delete", "namespace", space.name, f"--timeout={PATIENCE}s")
