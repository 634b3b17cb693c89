"""Records that do not fit, as `kubectl` shows them and as `lakestream dead-letters` mends them.

No kubelet runs here, so a forwarded port and a command in a pod end at the stand-ins below.
"""

import asyncio
import json
import socket
from types import SimpleNamespace
from unittest import mock

import msgspec
from typer.testing import CliRunner

from lakestream.roles.compactor import list_dead_letters, running_compactor
from lakestream.roles.settings import CompactorSettings
from lakestream_operator.cli.main import app
from lakestream_operator.kube.port_forward import PodTunnel
from tests.support.logs import append
from tests.support.manifests import HOME, catalog, cluster, policy, stream
from tests.support.waiting import eventually


async def start_pod(world):
    """Stands in for the StatefulSet's controller, and for the kubelet's report."""
    [brokers] = await world.all("StatefulSet")
    template = brokers["spec"]["template"]
    spec = {"securityContext": template["spec"]["securityContext"]}
    spec["containers"] = [
        {name: container[name] for name in ("name", "image", "securityContext")}
        for container in template["spec"]["containers"]
    ]
    metadata = {"name": "demo-0", "namespace": HOME, "labels": template["metadata"]["labels"]}
    await world.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
    ready = {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}
    await world.edit("Pod", "demo-0", ready, subresource="/status")
    return [container["name"] for container in spec["containers"]]


async def test_misfits_are_counted_warned_of_listed_and_redriven(world, monkeypatch):
    def hinted(type_):
        columns = [{"name": "total", "type": type_}]
        return policy(catalogRef="lake", columns=columns, evolution={"rescue": False})

    async def kubectl_get(name):
        got = await asyncio.to_thread(world.plane.kubectl, "-n", HOME, "get", "stream", name)
        return dict(zip(*map(str.split, got.stdout.splitlines()), strict=False))

    async def warning(reason):
        async def posted():
            return [event for event in await world.all("Event") if event["reason"] == reason]

        event, *_ = await eventually(posted)
        assert event["type"] == "Warning"
        return event["involvedObject"]["name"], event["message"]

    async def lakestream(*arguments):
        arguments = "dead-letters", *arguments, "orders", "-n", HOME, "-o", "json"
        done = await asyncio.to_thread(CliRunner().invoke, app, arguments, catch_exceptions=False)
        return json.loads(done.stdout)

    def forwarded(*_, **__):
        connection = socket.create_connection(("127.0.0.1", world.http_port))
        return SimpleNamespace(socket=lambda _: connection, close=connection.close)

    plain = {"schema": {"type": "JSON"}}
    lenient = policy("sales", of="sales", catalogRef="lake")
    await world.apply(cluster(), catalog(), stream(**plain), stream("sales", **plain))
    await world.apply(hinted("long"), lenient)
    for name in ("orders", "sales"):
        await world.condition("MaterializationPolicy", name)
        [log_id] = (await world.catalog()).topics[name].log_ids
        totals = (json.dumps({"total": total}).encode() for total in (1, 2, 3, "n/a"))
        await append(world.engine, log_id, *totals, *[b"{"] * (name == "orders"))
    containers = await start_pod(world)
    monkeypatch.setenv("KUBECONFIG", str(world.plane.kubeconfig))

    async with running_compactor(world.engine, CompactorSettings(interval=0.2)):
        for reason, name in ("BadRecords", "orders"), ("ValuesRescued", "sales"):
            subject, message = await warning(reason)
            assert subject == name and "add {name: total, type: string}" in message
        rows = [await kubectl_get(name) for name in ("orders", "sales")]
        assert [(row["DEAD"], row["RESCUED"]) for row in rows] == [("2", "0"), ("0", "1")]

        known = await world.catalog()
        orders = known.topics["orders"]
        letters = await list_dead_letters(world.engine, orders, known.resolve(orders))
        with mock.patch.object(PodTunnel, "run", return_value=msgspec.json.encode(letters)) as run:
            assert (await lakestream("list"))["records"] == 2
        container, _, *command = run.call_args.args
        assert container in containers
        with mock.patch("lakestream_operator.cli.commands._target") as target:
            target().dead_letters.return_value = letters
            in_the_pod = CliRunner().invoke(app, command, catch_exceptions=False).stdout
        assert json.loads(in_the_pod)["records"] == 2

        await world.apply(hinted("string"))
        await world.condition("Stream", "orders", reason="Applied")
        with mock.patch("kubernetes.stream.portforward", forwarded):
            outcome = await lakestream("redrive", "--yes")
        assert (outcome["passed"], outcome["stayed"]) == (1, 1)

    # The operator's next edit of the stream neither forgets the request nor repeats it.
    await world.apply(stream(**plain, partitions=2))
    await world.condition("Stream", "orders")
    orders = (await world.catalog()).topics["orders"]
    assert (len(orders.log_ids), orders.redrives) == (2, 1)
