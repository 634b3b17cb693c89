"""A LakestreamCluster and its children."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from lakestream_operator.controller.cache import WATCHED
from lakestream_operator.plan.workloads.naming import key_of
from tests.support.bodies import SECURE, STORES, store_secrets, stored_secret
from tests.support.manifests import HOME, baseline, catalog, cluster, stream, user
from tests.support.waiting import eventually
from tests.support.world import metric, writes

WORKLOADS = {"broker": "StatefulSet", "compactor": "Deployment", "gc": "Deployment"}
CLUSTER = ("LakestreamCluster", "demo")


async def start(world, **spec):
    await world.apply(*store_secrets(), cluster(**STORES | spec))
    return await world.cluster_ready()


async def templates(world):
    return {
        role: (await world.get(kind, f"demo-{role}"))["spec"]["template"]
        for role, kind in WORKLOADS.items()
    }


async def everything(world):
    return [body for kind in WATCHED for body in await world.all(kind)]


async def add_pod(world, name="demo-broker-0", **spec):
    """What the StatefulSet's controller would create. Pod Security judges it."""
    template = (await world.get("StatefulSet", "demo-broker"))["spec"]["template"]
    metadata = template["metadata"] | {"name": name, "namespace": HOME}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"] | spec}
    await world.apply(pod)


async def test_a_cluster_is_reconciling_until_its_pods_are_up_and_then_tells_its_addresses(world):
    world.pods_run = False
    await world.apply(*store_secrets(), cluster(**STORES))
    waiting = await world.condition(*CLUSTER, reason="RollingOut")
    assert {c["type"]: c["status"] for c in waiting["status"]["conditions"]} == {
        "Ready": "False",
        "Reconciling": "True",
    }
    world.pods_run = True
    status = (await world.cluster_ready())["status"]
    assert [condition["type"] for condition in status.pop("conditions")] == ["Ready"]
    assert status.pop("journal").keys() >= {"lastCheckpointTime", "lagSeconds"}
    assert status == {
        "observedGeneration": 1,
        "bootstrapServers": "demo-kafka.data.svc:9092",
        "schemaRegistryUrl": "http://demo-kafka.data.svc:8080/registry",
        "icebergUrl": "http://demo-kafka.data.svc:8080/iceberg",
        "version": "0.1.0",
        "holdsData": False,
        "replicas": 2,
        "readyReplicas": 2,
        "selector": "app.kubernetes.io/instance=demo,app.kubernetes.io/component=broker",
    }

    async def reasons():
        return {event["reason"] for event in await world.all("Event")} >= {"RollingOut", "Applied"}

    await eventually(reasons)
    wait = ("-n", HOME, "wait", "--for=condition=Ready", "--timeout=120s", "lsc/demo")
    await asyncio.to_thread(world.plane.kubectl, *wait)


@pytest.mark.parametrize("spec", [{}, STORES | {"security": SECURE}], ids=["embedded", "scaled"])
async def test_nothing_is_written_when_nothing_changed_even_by_a_new_leader(world, spec):
    declared = cluster(**spec)
    declared["metadata"]["labels"] = {"app.kubernetes.io/part-of": "gitops-marker"}
    others = [catalog(), baseline(), stream(deletionPolicy="Delete"), user()]
    await world.apply(*store_secrets(), declared, *others)
    for body in (declared, *others):
        await world.condition(body["kind"], body["metadata"]["name"])

    async def counted():
        table = (await world.get("Stream", "orders"))["status"].get("materialization")
        counts = (await world.get("MaterializationPolicy", "tables"))["status"]["streams"]
        return table and counts["total"]

    await eventually(counted)
    before = await everything(world), writes(), (await world.catalog()).version
    await world.passes()
    await world.stop_operator()
    world.start_operator()
    await world.passes()
    assert (await everything(world), writes(), (await world.catalog()).version) == before

    for body in before[0]:
        ours = [
            entry["fieldsV1"]
            for entry in body["metadata"].get("managedFields", ())
            if entry["manager"] == "lakestream-operator"
        ]
        if body["apiVersion"].startswith("lakestream.io"):
            assert not any("f:spec" in fields for fields in ours)
            assert "annotations" not in body["metadata"]
        else:
            assert "gitops-marker" not in json.dumps(body)


async def test_a_deleted_or_edited_child_comes_back(world):
    await start(world)

    async def children():
        kinds = ("Service", "StatefulSet", "NetworkPolicy", "PodDisruptionBudget", "Deployment")
        found = {key_of(b): b for kind in kinds for b in await world.all(kind)}
        for body in found.values():
            for allocated in ("clusterIP", "clusterIPs"):
                body["spec"].pop(allocated, None)
        return {key: (b["spec"], b["metadata"].get("labels")) for key, b in found.items()}

    wanted = await children()

    async def restored():
        assert await children() == wanted
        return True

    for key in wanted:
        await world.delete(key.kind, key.name)
    await eventually(restored)

    container = "/spec/template/spec/containers/0"
    for kind, name, *steps in [
        ("StatefulSet", "demo-broker", ("replace", "/spec/replicas", 7)),
        ("StatefulSet", "demo-broker", ("replace", f"{container}/image", "other:1")),
        ("Deployment", "demo-gc", ("add", f"{container}/env/-", {"name": "A", "value": "b"})),
        ("Deployment", "demo-gc", ("remove", f"{container}/livenessProbe", None)),
        ("Service", "demo-kafka", ("replace", "/spec/ports/0/port", 1)),
        ("Service", "demo-kafka", ("add", "/spec/selector/extra", "x")),
        ("Service", "demo-broker", ("remove", "/metadata/labels", None)),
        ("NetworkPolicy", "demo-lakestream", ("remove", "/spec/ingress/0/from", None)),
    ]:
        patch = [dict(zip(("op", "path", "value"), step, strict=True)) for step in steps]
        await world.edit(kind, name, patch)
        await eventually(restored, what=f"{name} to recover from {steps}")


async def test_a_restart_by_kubectl_rollout_is_not_undone(world):
    await start(world)
    mark = {"kubectl.kubernetes.io/restartedAt": "now"}
    patch = {"spec": {"template": {"metadata": {"annotations": mark}}}}
    before = metric("writes_total", kind="StatefulSet")
    await world.edit("StatefulSet", "demo-broker", patch)
    await eventually(lambda: metric("writes_total", kind="StatefulSet") > before)
    await world.passes()
    assert (await templates(world))["broker"]["metadata"]["annotations"].items() >= mark.items()
    assert metric("writes_total", kind="StatefulSet") == before + 1


async def test_an_autoscaler_owns_the_count_and_scaling_restarts_nothing(world):
    ready = await start(world)
    before = await templates(world)
    scale = await world.edit(*CLUSTER, {"spec": {"replicas": 4}}, subresource="/scale")
    assert scale["status"] == {"replicas": 2, "selector": ready["status"]["selector"]}
    await world.edit(
        "Deployment", "demo-compactor", {"spec": {"replicas": 3}}, subresource="/scale"
    )
    await world.apply(cluster(**STORES, kafka={"defaultPartitions": 3}))
    assert (await world.cluster_ready())["status"]["readyReplicas"] == 4
    await world.passes()
    assert (await world.get("Deployment", "demo-compactor"))["spec"]["replicas"] == 3
    assert await templates(world) == before


async def test_an_operator_upgrade_restarts_only_clusters_that_follow_its_image(world):
    await start(world, image="pinned:1")
    before = await templates(world)
    await world.stop_operator()
    world.start_operator(image="lakestream:2")
    await world.passes()
    assert await templates(world) == before
    await start(world)
    for template in (await templates(world)).values():
        assert template["spec"]["containers"][0]["image"] == "lakestream:2"


async def test_a_secret_that_is_missing_is_named_and_one_that_changes_restarts_its_users(world):
    registry = {"url": "http://registry", "credentialsSecretRef": {"name": "registry"}}
    await world.apply(*store_secrets(), cluster(**STORES, schemaRegistry=registry))
    await world.condition(*CLUSTER, reason="SecretNotFound", saying="Secret data/registry")
    assert not await world.all("StatefulSet")

    await world.apply(stored_secret("registry", username="a", password="b"))
    await world.cluster_ready()
    before = await templates(world)
    await world.apply(stored_secret("registry", username="a", password="rotated"))

    async def restarted():
        after = await templates(world)
        return {role for role in WORKLOADS if after[role] != before[role]} == {
            "broker",
            "compactor",
        }

    await eventually(restarted)


async def test_a_wrong_image_bucket_or_password_shows_on_the_cluster_in_words(world):
    await start(world)
    await add_pod(world)

    async def broker_is(**state):
        container = {"name": "broker", "image": "typo:1", "ready": False, "restartCount": 0}
        status = {"podIP": "127.0.0.1", "containerStatuses": [container | {"imageID": ""} | state]}
        await world.edit("Pod", "demo-broker-0", {"status": status}, subresource="/status")

    await broker_is(state={"waiting": {"reason": "ImagePullBackOff", "message": "not found"}})
    await world.condition(*CLUSTER, reason="ImageUnavailable", saying="typo:1: not found")
    await broker_is(state={"terminated": {"exitCode": 1, "message": "NoSuchBucket: lake"}})
    await world.condition(*CLUSTER, reason="PodNotReady", saying="NoSuchBucket: lake")
    await world.delete("Pod", "demo-broker-0")
    await world.cluster_ready()

    async def readyz(request):
        return web.Response(status=503, text="password authentication failed\n")

    async with RawTestServer(readyz) as server:
        (container,) = (await templates(world))["broker"]["spec"]["containers"]
        container["ports"][-1]["containerPort"] = server.port
        await add_pod(world, containers=[container])
        await broker_is(state={"running": {}})
        await world.condition(*CLUSTER, reason="PodNotReady", saying="password authentication")


async def test_a_cluster_whose_brokers_do_not_answer_is_not_ready(world):
    await start(world)
    world.pods_run = False  # the broker keeps the earlier token
    await world.apply(stream())
    await world.condition("Stream", "orders")
    await world.edit("Secret", "demo-admin", {"stringData": {"token": "rotated"}})
    await world.condition(*CLUSTER, reason="RollingOut")
    await world.roll_out(await world.get("StatefulSet", "demo-broker"))
    await world.condition(*CLUSTER, reason="BrokersUnreachable", saying="401")
    await world.condition("Stream", "orders")
    world.pods_run = True
    await world.cluster_ready()


async def test_each_broker_is_told_the_zone_of_its_node(world):
    await start(world)
    zones = {"east": {"topology.kubernetes.io/zone": "east-1a"}, "nowhere": {}}
    for ordinal, (node, labels) in enumerate(zones.items()):
        metadata = {"name": node, "labels": labels}
        await world.apply({"apiVersion": "v1", "kind": "Node", "metadata": metadata})
        await add_pod(world, f"demo-broker-{ordinal}", nodeName=node)

    async def told():
        pods = await world.all("Pod")
        found = [pod["metadata"]["annotations"].get("lakestream.io/zone") for pod in pods]
        return found == ["east-1a", ""]

    await eventually(told)


async def test_a_pod_setting_that_kubernetes_refuses_stalls_the_cluster_but_not_its_streams(world):
    await start(world)
    for pod, cause in [
        ({"resources": {"limits": {"memory": "-1"}}}, "must be greater than or equal to 0"),
        ({"tolerations": [{"operater": "Exists"}]}, "operater"),
    ]:
        await world.apply(cluster(**STORES, gc={"pod": pod}), stream())
        body = await world.condition(*CLUSTER, reason="ApplyRefused", saying=cause)
        assert body["status"]["conditions"][1]["type"] == "Stalled"
        await world.condition("Stream", "orders")
    await start(world)


async def test_optional_parts_come_and_go(world):
    external = {"serviceType": "NodePort", "advertisedAddress": "node:30094", "allowInsecure": True}
    await start(world, external=external)
    assert (await world.get("Service", "demo-external"))["spec"]["ports"][0]["nodePort"]
    await world.apply(cluster(**STORES, monitoring={"podMonitor": {"enabled": True}}))
    await world.condition(*CLUSTER, reason="ApplyFailed", saying="podMonitor")
    await world.gone("Service", "demo-external")

    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    version = {"name": "v1", "served": True, "storage": True}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "scope": "Namespaced",
            "versions": [version | {"schema": {"openAPIV3Schema": anything}}],
        },
    }
    await world.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
    await world.cluster_ready()
    monitor = await world.get("PodMonitor", "demo-lakestream")
    assert monitor["spec"]["podMetricsEndpoints"] == [{"port": "metrics"}]
    await start(world)
    await world.gone("PodMonitor", "demo-lakestream")


async def test_a_suspended_cluster_is_left_alone_while_its_streams_go_on(world):
    await start(world)
    await world.stop_operator()
    await world.apply(cluster(**STORES, suspend=True, image="other:1"), stream())
    await world.delete("Service", "demo-kafka")
    world.start_operator()
    await world.condition("Stream", "orders")
    await world.passes()
    assert await world.get("Service", "demo-kafka") is None
    assert (await templates(world))["gc"]["spec"]["containers"][0]["image"] == "lakestream:1"
    await start(world)
    assert await world.get("Service", "demo-kafka")


async def test_a_suspended_cluster_keeps_its_tenants_and_its_security_until_it_resumes(world):
    await start(world, allowedNamespaces=["shop"])
    await world.apply(user(namespace="shop"))
    await world.condition("StreamUser", "app", "shop")
    await world.stop_operator()
    edits = {"allowedNamespaces": ["finance"], "security": SECURE}
    await world.apply(cluster(**STORES, **edits, suspend=True))
    await world.apply(stream(namespace="shop"), user(namespace="finance"))
    world.start_operator()
    await world.condition("Stream", "orders", "shop")
    await world.condition("StreamUser", "app", "finance", reason="NamespaceNotAllowed")
    assert list((await world.catalog()).users) == ["shop.app"]
    assert await world.get("Secret", "app-lakestream", "finance") is None

    await start(world, **edits)
    await world.condition("StreamUser", "app", "finance")
    assert list((await world.catalog()).users) == ["finance.app"]


async def test_a_recreated_cluster_adopts_its_volume_and_its_topics(world):
    await world.apply(cluster(), stream())
    topic = (await world.condition("Stream", "orders"))["status"]["topicId"]
    await add_pod(world)
    volume = await world.get("PersistentVolumeClaim", "demo-data")
    await world.delete(*CLUSTER)
    await world.condition("Stream", "orders", reason="ClusterNotFound")

    await world.apply(cluster())
    uid = (await world.cluster_ready())["metadata"]["uid"]
    assert (await world.condition("Stream", "orders"))["status"]["topicId"] == topic
    assert await world.get("PersistentVolumeClaim", "demo-data") == volume
    owners = (await world.get("StatefulSet", "demo-broker"))["metadata"]["ownerReferences"]
    assert [owner["uid"] for owner in owners] == [uid]


async def test_an_object_of_the_same_name_is_not_taken_over(world):
    theirs = {"ports": [{"port": 1}]}
    metadata = {"name": "demo-kafka", "namespace": HOME}
    await world.apply({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": theirs})
    before = await world.get("Service", "demo-kafka")
    await world.apply(cluster())
    await world.condition(*CLUSTER, reason="NameTaken", saying="Service data/demo-kafka")
    assert await world.get("Service", "demo-kafka") == before
    await world.delete("Service", "demo-kafka")
    await world.cluster_ready()


async def test_a_recovery_is_offered_and_its_token_reaches_only_gc(world):
    await start(world)
    before, said = await templates(world), {}

    async def readyz(request):
        return web.Response(status=503, text=said[request.url.port])

    async def add_waiting_pod(name, role, port):
        template = before[role]
        (container,) = template["spec"]["containers"]
        ports = [{"name": "metrics", "containerPort": port}]
        spec = template["spec"] | {"containers": [container | {"ports": ports}]}
        metadata = template["metadata"] | {"name": name, "namespace": HOME}
        await world.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        state = {"name": role, "image": "i", "imageID": "", "ready": False, "restartCount": 0}
        status = {"podIP": "127.0.0.1", "containerStatuses": [state | {"state": {"running": {}}}]}
        await world.edit("Pod", name, {"status": status}, subresource="/status")

    async with RawTestServer(readyz) as broker, RawTestServer(readyz) as gc:
        said[broker.port] = said[gc.port] = "recovery ab12cd34-1 is needed: the database is empty"
        for ordinal in range(9):  # More than the operator asks.
            await add_waiting_pod(f"demo-broker-{ordinal}", "broker", broker.port)
        await add_waiting_pod("demo-gc-0", "gc", gc.port)
        await world.condition(*CLUSTER, reason="RecoveryNeeded", saying='recover: "ab12cd34-1"')

        await world.edit(*CLUSTER, {"spec": {"recover": "ab12cd34-1"}})
        said[gc.port] = "recovery ab12cd34-1 is running: Reading the journal"
        await world.condition(*CLUSTER, reason="Recovering", saying="Reading the journal")
    after = await templates(world)
    assert [role for role in WORKLOADS if after[role] != before[role]] == ["gc"]
    strategy = (await world.get("Deployment", "demo-gc"))["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}

    await world.edit(*CLUSTER, {"spec": {"recover": None}})
    await world.cluster_ready()
    assert await templates(world) == before


async def test_a_token_that_would_start_the_next_recovery_is_pointed_out(world):
    await start(world, recover=f"{world.engine.cluster_id[:8]}-1")
    await world.condition(*CLUSTER, saying="names a recovery that has not happened")
