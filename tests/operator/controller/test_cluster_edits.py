"""Edits and neighbours of a LakestreamCluster that could cost it its data or its clients."""

import asyncio

import pytest
from cryptography import x509

from lakestream_operator.plan.workloads.naming import key_of
from tests.support.bodies import SECURE, STORES, store_secrets, stored_secret
from tests.support.clients import produce
from tests.support.kubernetes import ApiError
from tests.support.manifests import HOME, cluster, stream, user
from tests.support.waiting import eventually

CLUSTER = ("LakestreamCluster", "demo")
INSTANCE = "app.kubernetes.io/instance"


async def start(world, **spec):
    await world.apply(*store_secrets(), cluster(**STORES | spec))
    return await world.cluster_ready()


async def workloads(world):
    return [*await world.all("StatefulSet"), *await world.all("Deployment")]


async def add_pods(world):
    """One pod of each workload, named after it. Each stays until `end_pod`."""
    for workload in await workloads(world):
        template = workload["spec"]["template"]
        own = {"name": key_of(workload).name, "namespace": HOME, "finalizers": ["test/kubelet"]}
        metadata = template["metadata"] | own
        await world.apply(template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


async def end_pod(world, name):
    await world.delete("Pod", name)
    await world.edit("Pod", name, {"metadata": {"finalizers": None}})


async def variable(world, name):
    brokers = await world.get("StatefulSet", "demo-broker")
    (container,) = brokers["spec"]["template"]["spec"]["containers"]
    return {each["name"]: each.get("value") for each in container["env"]}.get(f"LAKESTREAM_{name}")


async def point_the_secret_elsewhere(world):
    await world.apply(stored_secret("db", uri="postgresql://app:marker-db@restored/app"))


async def name_another_secret(world):
    await world.apply(stored_secret("restored", uri="postgresql://app:marker-db@restored/app"))
    await world.edit(*CLUSTER, {"spec": {"metadataStore": {"urlSecretRef": {"name": "restored"}}}})


async def recreate_the_cluster(world):
    await world.delete(*CLUSTER)
    await world.apply(cluster(**STORES))


@pytest.mark.parametrize(
    "edit", [point_the_secret_elsewhere, name_another_secret, recreate_the_cluster]
)
async def test_every_old_pod_is_gone_before_one_starts_on_other_stores(world, edit):
    await start(world)
    await add_pods(world)
    await edit(world)
    try:
        await world.condition(*CLUSTER, reason="RollingOut", saying="start: Pod demo-broker")
        assert await workloads(world) == []
    finally:
        await end_pod(world, "demo-broker")
        await end_pod(world, "demo-compactor")
        await world.delete("Pod", "demo-gc")
    try:
        await world.condition(*CLUSTER, reason="RollingOut", saying="start: Pod demo-gc")
        await world.passes()
        assert await workloads(world) == []
    finally:
        await end_pod(world, "demo-gc")
    await world.cluster_ready()
    assert len(await workloads(world)) == 3


async def test_a_new_password_rolls_the_workloads_beside_their_old_pods(world):
    await start(world)
    await add_pods(world)
    before = {w["metadata"]["uid"]: w["spec"]["template"] for w in await workloads(world)}
    await world.apply(stored_secret("db", uri="postgresql://app:rotated@db/app"))

    async def rolled():
        after = {w["metadata"]["uid"]: w["spec"]["template"] for w in await workloads(world)}
        return after.keys() == before.keys() and all(after[uid] != before[uid] for uid in after)

    try:
        await eventually(rolled)
    finally:
        for role in ("broker", "compactor", "gc"):
            await end_pod(world, f"demo-{role}")


async def test_a_bucket_can_be_corrected_until_a_record_is_stored(world):
    async def set_url(url):
        await world.edit(*CLUSTER, {"spec": {"objectStore": {"url": url}}})

    world.pods_run = False
    await world.apply(*store_secrets(), cluster(**STORES), stream())
    await world.condition(*CLUSTER, reason="RollingOut")
    await set_url("s3://exists/but-mistyped")
    world.pods_run = True
    await world.cluster_ready()
    await world.condition("Stream", "orders")
    await set_url("s3://lake/corrected")
    assert (await world.cluster_ready())["status"]["holdsData"] is False
    assert await variable(world, "STORAGE") == "s3://lake/corrected"

    await asyncio.to_thread(produce, f"127.0.0.1:{world.kafka_port}", "orders", [b"first"])

    async def holds_data():
        return (await world.get(*CLUSTER))["status"]["holdsData"]

    await eventually(holds_data)
    with pytest.raises(ApiError, match="url cannot change"):
        await set_url("s3://lake/swapped")

    await world.apply(stream(deletionPolicy="Delete"))
    await world.condition("Stream", "orders")
    await world.delete("Stream", "orders")
    await world.gone("Stream", "orders")
    await world.passes()
    assert await holds_data(), "its tables would still be there"


def taken_by_argo_cd(body, application):
    """Whether a sync with pruning, or the Application's deletion, deletes an object that is not in
    Git, under label tracking. Annotation tracking takes only what Argo CD has annotated itself."""
    metadata = body["metadata"]
    tracked = metadata.get("labels", {}).get(INSTANCE) == application
    options = metadata.get("annotations", {}).get("argocd.argoproj.io/sync-options", "").split(",")
    spared = {"Prune=false", "Delete=false"} <= set(options)
    return tracked and not metadata.get("ownerReferences") and not spared


async def test_an_application_of_the_clusters_name_takes_no_volume_and_no_orphaned_secret(world):
    await world.apply(cluster(security=SECURE), user())
    await world.condition("StreamUser", "app")
    kept = [*await world.all("PersistentVolumeClaim"), *await world.all("Secret")]
    assert {"demo-data", "demo-lakestream-ca", "app-lakestream"} <= {key_of(b).name for b in kept}
    for body in kept:
        body["metadata"].pop("ownerReferences", None)
        assert not taken_by_argo_cd(body, "demo"), key_of(body)


@pytest.mark.parametrize("namespaces", [(), (HOME,)], ids=["all", "one namespace"])
async def test_a_volume_that_the_first_release_left_behind_is_spared_too(idle_world, namespaces):
    world, name = idle_world, f"left{len(namespaces)}"
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    for volume, manager in ((f"{name}-data", "lakestream-operator"), (f"{name}-theirs", "Helm")):
        labels = {INSTANCE: name, "app.kubernetes.io/managed-by": manager}
        metadata = {"name": volume, "namespace": HOME, "labels": labels}
        claim = {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata}
        await world.apply(claim | {"spec": spec})
    world.start_operator(namespaces=namespaces)

    async def spared(volume=f"{name}-data"):
        return not taken_by_argo_cd(await world.get("PersistentVolumeClaim", volume), name)

    await eventually(spared)
    assert not await spared(f"{name}-theirs")


async def test_a_load_balancer_is_advertised_and_certified_under_its_own_address(world):
    external = {"serviceType": "LoadBalancer"}
    await world.apply(*store_secrets(), cluster(**STORES, external=external, security=SECURE))
    await world.condition(*CLUSTER, reason="AddressPending", saying="Service data/demo-external")

    async def advertises(address):
        async def reported():
            return (await world.cluster_ready())["status"]["externalAddress"] == address

        await eventually(reported)
        assert await variable(world, "EXTERNAL_ADDRESS") == address
        pem = (await world.values("demo-lakestream-tls"))["tls.crt"]
        extensions = x509.load_pem_x509_certificate(pem).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        assert address.rpartition(":")[0].strip("[]") in {str(name.value) for name in names}

    for ingress, address in [
        ({"hostname": "lb.example.com"}, "lb.example.com:9094"),
        ({"ip": "2001:db8::7"}, "[2001:db8::7]:9094"),
    ]:
        status = {"status": {"loadBalancer": {"ingress": [ingress]}}}
        await world.edit("Service", "demo-external", status, subresource="/status")
        await advertises(address)
    await world.edit(*CLUSTER, {"spec": {"external": {"advertisedAddress": "mine.example:443"}}})
    await advertises("mine.example:443")


async def test_a_node_port_without_an_address_says_so_and_its_streams_go_on(world):
    external = {"serviceType": "NodePort", "allowInsecure": True}
    await world.apply(*store_secrets(), cluster(**STORES, external=external), stream())
    await world.condition(*CLUSTER, reason="InvalidSpec", saying="NodePort needs advertisedAddress")
    await world.condition("Stream", "orders")
    ready = await start(world, external=external | {"advertisedAddress": "localhost:9094"})
    assert ready["status"]["externalAddress"] == "localhost:9094"


async def test_scaling_an_embedded_cluster_says_that_it_cannot(world):
    async def scale(count):
        command = ("-n", HOME, "scale", "lsc/demo", f"--replicas={count}")
        return await asyncio.to_thread(world.plane.kubectl, *command, check=False)

    await world.apply(cluster(broker={"replicas": 1}))
    await world.cluster_ready()
    assert "an embedded cluster is one pod" in (await scale(3)).stderr
    await scale(2)
    ready = await world.condition(*CLUSTER, saying="is one pod and cannot be scaled")
    assert ready["status"]["replicas"] == 1
