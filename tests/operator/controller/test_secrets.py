"""TLS, users and the secret values of catalogs."""

import asyncio
import json
import logging
import ssl
from datetime import UTC, datetime

import pytest
from confluent_kafka import Producer
from prometheus_client import generate_latest

from lakestream_operator.controller.apply import Applier
from lakestream_operator.controller.cache import WATCHED, ObjectCache
from lakestream_operator.kube.client import Kube, KubeError
from lakestream_operator.plan.workloads import certificates
from tests.support.bodies import SECURE, STORES, store_secrets, stored_secret
from tests.support.manifests import catalog, cluster, stream, user
from tests.support.security import Authority
from tests.support.waiting import eventually

READS = [{"topic": "orders", "operations": ["Read"]}]
GIVEN = {"name": "mine", "key": "password"}


def visible_topics(world, login):
    client = Producer(
        {
            "bootstrap.servers": f"127.0.0.1:{world.kafka_port}",
            "security.protocol": "SASL_SSL",
            "sasl.mechanism": "SCRAM-SHA-512",
            "sasl.username": login["username"].decode(),
            "sasl.password": login["password"].decode(),
            "ssl.ca.pem": login["ca.crt"].decode(),
        }
    )
    return list(client.list_topics(timeout=60).topics)


async def test_a_users_secret_is_all_that_a_client_needs_and_deleting_the_user_revokes_it(world):
    tenant = [stream(namespace="shop"), stream("hidden", "shop"), user("app", "shop", access=READS)]
    await world.apply(cluster(security=SECURE, allowedNamespaces=["shop"]), *tenant)
    status = (await world.condition("StreamUser", "app", "shop"))["status"]
    await world.condition("Stream", "orders", "shop")
    login = await world.values(status["secretName"], "shop")
    assert set(login) == {"username", "password", "bootstrap.servers", "sasl.jaas.config", "ca.crt"}
    assert await asyncio.to_thread(visible_topics, world, login) == ["orders"]

    async def verifier():
        return (await world.catalog()).users["shop.app"].verifier

    async def rotated():
        return await verifier() != before

    before = await verifier()
    await world.delete("Secret", status["secretName"], "shop")
    await eventually(rotated)
    new = await world.values(status["secretName"], "shop")
    assert new["password"] != login["password"]
    assert await asyncio.to_thread(visible_topics, world, new) == ["orders"]

    async def revoked():
        return not (await world.catalog()).users

    await world.delete("StreamUser", "app", "shop")
    await eventually(revoked)


async def test_a_resource_reads_only_secrets_of_its_own_namespace(world):
    await world.apply(
        cluster(allowedNamespaces=["shop"]),
        stored_secret("mine", password="the-platform's"),
        user("app", "shop", passwordSecretRef=GIVEN),
        user("app", "finance"),
    )
    await world.condition("StreamUser", "app", "shop", reason="SecretNotFound", saying="mine")
    await world.condition("StreamUser", "app", "finance", reason="NamespaceNotAllowed")
    assert not await world.all("Secret", "shop") + await world.all("Secret", "finance")
    await world.apply(stored_secret("mine", "shop", password="the-tenant's\n"))
    await world.condition("StreamUser", "app", "shop")
    assert (await world.values("app-lakestream", "shop"))["password"] == b"the-tenant's"


async def test_somebody_elses_secret_is_neither_overwritten_nor_used_as_a_password(world):
    await world.apply(stored_secret("app-lakestream", password="theirs"))
    before = await world.get("Secret", "app-lakestream")
    await world.apply(cluster(), user())
    await world.condition("StreamUser", "app", reason="NameTaken", saying="app-lakestream")
    await world.cluster_ready()
    assert await world.get("Secret", "app-lakestream") == before
    assert not (await world.catalog()).users


async def test_a_secret_that_appears_between_the_read_and_the_write_is_not_overwritten(idle_world):
    world = idle_world
    await world.apply(stored_secret("raced", value="theirs"))
    applier = Applier(world.kube, ObjectCache(world.kube, lambda: None))
    with pytest.raises(KubeError) as refusal:
        await applier.apply(stored_secret("raced", value="ours"), live=None)
    assert refusal.value.status == 409
    assert await world.values("raced") == {"value": b"theirs"}


async def test_a_user_whose_secret_cannot_be_written_holds_up_nothing_else(world, monkeypatch):
    apply = Kube.apply

    async def behind_a_broken_webhook(self, body):
        if body["metadata"]["namespace"] == "shop":
            raise KubeError(500, "failed calling webhook")
        return await apply(self, body)

    with monkeypatch.context() as patch:
        patch.setattr(Kube, "apply", behind_a_broken_webhook)
        await world.apply(user("app", "shop"), cluster(allowedNamespaces=["shop"]), user())
        await world.condition("StreamUser", "app", "shop", reason="ApplyFailed", saying="webhook")
        await world.condition("StreamUser", "app")
        await world.cluster_ready()
    await world.condition("StreamUser", "app", "shop")


async def served_certificate(world):
    pem = await asyncio.to_thread(ssl.get_server_certificate, ("127.0.0.1", world.http_port))
    return pem.encode()


async def test_an_ageing_certificate_is_renewed_and_served_without_a_restart(world):
    await world.apply(cluster(security={"tls": {}}))
    await world.cluster_ready()
    workload = await world.get("StatefulSet", "demo-broker")
    signer = await world.values("demo-lakestream-ca")
    first = await world.values("demo-lakestream-tls")
    long_ago = datetime.now(UTC) - certificates.CERTIFICATE_LIFE * 0.9
    aged = certificates.server_certificate({}, signer, ["127.0.0.1"], long_ago)
    await world.edit("Secret", "demo-lakestream-tls", {"data": stored_secret("", **aged)["data"]})

    async def renewed():
        current = await world.values("demo-lakestream-tls")
        assert current["tls.crt"] not in (first["tls.crt"], aged["tls.crt"])
        return await served_certificate(world) == current["tls.crt"]

    await eventually(renewed)
    await world.cluster_ready()
    assert await world.values("demo-lakestream-ca") == signer
    assert (await world.get("StatefulSet", "demo-broker"))["spec"] == workload["spec"]


async def test_a_given_certificate_is_served_and_never_written_to(world, tmp_path):
    certificate, key = Authority(tmp_path / "ca").issue()
    await world.apply(stored_secret("given", **{"tls.crt": certificate, "tls.key": key}))
    before = await world.get("Secret", "given")
    await world.apply(cluster(security={"tls": {"secretName": "given"}}))
    assert (await world.cluster_ready())["status"]["icebergUrl"].startswith("https://")
    assert await served_certificate(world) == certificate
    assert await world.get("Secret", "given") == before
    assert await world.get("Secret", "demo-lakestream-ca") is None


async def test_secret_values_reach_those_who_need_them_and_appear_nowhere_else(world, caplog):
    caplog.set_level(logging.DEBUG)
    source = {"token": {"secretKeyRef": {"name": "polaris", "key": "token"}}}
    await world.apply(
        *store_secrets(),
        stored_secret("polaris", token="marker-token"),
        stored_secret("mine", password="marker-password"),
        cluster(**STORES, security=SECURE),
        catalog(connection={"type": "rest", "uri": "http://polaris"}, connectionFrom=source),
        user(passwordSecretRef=GIVEN),
    )
    await world.cluster_ready()
    await world.condition("StreamUser", "app")
    compactor = (await world.get("Deployment", "demo-compactor"))["spec"]

    async def compactor_has(token):
        file = (await world.values("demo-catalogs")).get("lake.json", "{}")
        return json.loads(file) == {"token": token}

    await eventually(lambda: compactor_has("marker-token"))
    await world.apply(stored_secret("polaris", token="marker-rotated"))
    await eventually(lambda: compactor_has("marker-rotated"))
    assert (await world.get("Deployment", "demo-compactor"))["spec"] == compactor

    bodies = [body for kind in (*WATCHED, "Event") for body in await world.all(kind)]
    visible = [body["metadata"] if body["kind"] == "Secret" else body for body in bodies]
    text = f"{json.dumps(visible)} {caplog.text} {generate_latest()} {await world.catalog()}"
    assert "creating Secret data/demo-admin" in text
    assert "marker-" not in text
    assert (await world.values("demo-admin"))["token"].decode() not in text
