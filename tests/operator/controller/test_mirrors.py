"""The pods and the Secret of StreamMirrors, on a real API server."""

import json
import logging

from lakestream.api import admin
from lakestream.api.errors import InvalidArgument
from tests.support.bodies import STORES, store_secrets, stored_secret
from tests.support.manifests import HOME, cluster, mirror
from tests.support.waiting import eventually

SASL = {"sasl": {"mechanism": "PLAIN", "credentialsSecretRef": {"name": "login"}}}
MIRROR, PODS = ("StreamMirror", "old"), ("Deployment", "demo-mirror-old")


def login(password):
    return stored_secret("login", username="reader", password=password)


async def start(world, *mirrors, **spec):
    await world.apply(*store_secrets(), login("marker-1"), cluster(**STORES, **spec), *mirrors)
    for each in mirrors:
        await world.condition("StreamMirror", each["metadata"]["name"], reason="MirrorNotRunning")


async def template(world, kind, name):
    return (await world.get(kind, name))["spec"]["template"]


async def add_pod(world, name, **metadata):
    body = await template(world, *PODS)
    metadata |= body["metadata"] | {"name": name, "namespace": HOME}
    await world.apply(body | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata})


async def test_a_mirror_gets_pods_that_see_only_its_login_and_loses_them_when_deleted(
    world, caplog
):
    caplog.set_level(logging.DEBUG, "lakestream_operator")
    verified = {"env": [{"name": "PGSSLMODE", "value": "verify-full"}], "nodeSelector": {"a": "b"}}
    own = {"env": [{"name": "OWN", "value": "1"}], "nodeSelector": {"near": "source"}}
    await start(
        world,
        mirror(source=SASL, replicas=3, pod=own),
        mirror("other"),
        compactor={"pod": verified},
    )
    await add_pod(world, "admitted-as-restricted")
    deployment = await world.get(*PODS)
    pod = deployment["spec"]["template"]["spec"]
    variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    assert (deployment["spec"]["replicas"], pod["containers"][0]["args"]) == (3, ["mirror"])
    assert {
        "LAKESTREAM_MIRROR": "old",
        "PGSSLMODE": "verify-full",
        "OWN": "1",
    }.items() <= variables.items()
    assert pod["nodeSelector"] == {"near": "source"}
    assert [each["secret"]["items"] for each in pod["volumes"] if "secret" in each] == [
        [{"key": "old.json", "path": "old.json"}]
    ]
    policy = (await world.get("NetworkPolicy", "demo-lakestream"))["spec"]["podSelector"]
    assert policy["matchLabels"].items() <= deployment["spec"]["selector"]["matchLabels"].items()

    async def rotated():
        return (
            json.loads((await world.values("demo-mirrors"))["old.json"])["password"] == "marker-2"
        )

    await world.apply(login("marker-2"))
    await eventually(rotated)
    await world.passes()
    assert (await world.get(*PODS))["spec"] == deployment["spec"]
    shown = [await world.all(kind) for kind in ("Deployment", "Pod", "StreamMirror", "Event")]
    assert "marker" not in f"{shown}{(await world.catalog()).mirrors}{caplog.text}"

    await world.stop_operator()
    await world.delete(*MIRROR)
    world.start_operator()
    await world.gone(*PODS)
    await world.passes()
    assert list((await world.catalog()).mirrors) == ["other"]
    assert list(await world.values("demo-mirrors")) == ["other.json"]
    await world.delete("StreamMirror", "other")
    await world.gone("Deployment", "demo-mirror-other")
    await world.gone("Secret", "demo-mirrors")


async def test_a_suspended_mirror_keeps_its_settings_and_still_follows_the_stores(world):
    await start(world, mirror(source=SASL, replicas=2))
    await add_pod(world, "mirror-pod", finalizers=["test/running"])
    await world.apply(mirror(suspend=True, replicas=5))
    before = await template(world, *PODS)

    await world.apply(stored_secret("db", uri="postgresql://app:marker-db@restored/app"))
    await world.condition(
        "LakestreamCluster", "demo", reason="RollingOut", saying="start: Pod mirror-pod"
    )
    await world.passes()
    assert await world.all("StatefulSet") == await world.all("Deployment") == []
    await world.delete("Pod", "mirror-pod")
    await world.edit("Pod", "mirror-pod", {"metadata": {"finalizers": None}})
    after = await eventually(lambda: world.get(*PODS))
    assert after["spec"]["replicas"] == 2
    assert after["spec"]["template"] != before
    assert b"marker-1" in (await world.values("demo-mirrors"))["old.json"]


async def test_a_mirrors_faulty_pod_shows_on_the_mirror_and_not_on_the_cluster(world):
    await start(world, mirror())
    await add_pod(world, "mirror-pod")
    unschedulable = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    await world.edit(
        "Pod", "mirror-pod", {"status": {"conditions": [unschedulable]}}, subresource="/status"
    )
    await world.condition(*MIRROR, reason="Unschedulable", saying="mirror-pod")
    await world.passes()
    await world.cluster_ready()
    await world.apply(mirror(replicas=0))
    await world.condition(*MIRROR, reason="ScaledToZero")


async def test_a_suspended_cluster_starts_no_mirror_on_an_image_that_it_has_not_applied(world):
    await start(world)
    await world.cluster_ready()
    await world.apply(cluster(**STORES, suspend=True, image="next"), mirror())
    await world.condition(*MIRROR, reason="MirrorNotRunning", saying="is suspended")
    assert await world.get(*PODS) is None


async def test_an_embedded_pod_runs_mirrors_only_once_its_engine_has_taken_one(world, monkeypatch):
    async def has_containers(*names):
        async def reached():
            pod = (await template(world, "StatefulSet", "demo-broker"))["spec"]
            return tuple(container["name"] for container in pod["containers"]) == names

        await eventually(reached)

    def refuse(draft, mirror):
        raise InvalidArgument("this release has no mirrors")

    await world.apply(cluster())
    await world.cluster_ready()
    with monkeypatch.context() as patch:
        patch.setattr(admin.Draft, "put_mirror", refuse)
        await world.apply(mirror())
        await world.condition(*MIRROR, reason="ChangeRefused")
        await world.passes()
        assert (await world.get("StatefulSet", "demo-broker"))["metadata"]["generation"] == 1
    await has_containers("broker", "compactor", "gc", "mirror")
    assert await world.all("Deployment") == []
    rules = (await world.get("NetworkPolicy", "demo-lakestream"))["spec"]["ingress"]
    assert {"port": 9095, "protocol": "TCP"} in rules[-1]["ports"]
    await world.apply(mirror(replicas=2))
    await world.condition(*MIRROR, reason="InvalidSpec", saying="spec.replicas")

    await world.stop_operator()
    await world.delete(*MIRROR)
    await world.apply(mirror("renamed"))
    world.start_operator()
    await world.condition("StreamMirror", "renamed", reason="MirrorNotRunning")
    await world.passes()
    assert (await world.get("StatefulSet", "demo-broker"))["metadata"]["generation"] == 2
    await world.delete("StreamMirror", "renamed")
    await has_containers("broker", "compactor", "gc")
