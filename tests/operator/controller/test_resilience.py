"""The operator itself: its Lease, its watches and its rights."""

import asyncio
import contextlib
import threading
import urllib.request

import pytest
import yaml

from lakestream_operator.kube.client import Credentials, Kube, KubeError
from lakestream_operator.kube.election import Election
from lakestream_operator.plan.workloads.naming import APIS
from lakestream_operator.resources import Key
from tests.support.kubernetes import CHART, SYSTEM, OperatorProcess, as_list, namespace
from tests.support.manifests import HOME, cluster, stream, user
from tests.support.waiting import eventually, until
from tests.support.world import metric, writes

LEASE = ("Lease", "lakestream-operator")


class Link:
    """A path to the API server that can swallow traffic, as a dead load balancer does."""

    def __init__(self, port):
        self._port = port
        self._epoch = 0
        self._writers = []
        self.open = True

    @classmethod
    @contextlib.asynccontextmanager
    async def to(cls, plane):
        link = cls(plane.server.port)
        server = await asyncio.start_server(link._connect, "127.0.0.1", 0)
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        link.kubeconfig = plane.server.write_kubeconfig(plane.token(), url=url)
        try:
            yield link
        finally:
            server.close()
            link.reset()

    def silence(self):
        """Existing connections stay open and carry nothing more."""
        self._epoch += 1

    def reset(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        self._writers.append(writer)
        if not self.open:
            writer.transport.abort()
            return
        epoch = self._epoch
        answers, upstream = await asyncio.open_connection("127.0.0.1", self._port)
        self._writers.append(upstream)

        async def carry(source, target):
            with contextlib.suppress(OSError):
                while data := await source.read(65536):
                    if epoch == self._epoch:
                        target.write(data)
            if epoch == self._epoch:
                target.close()

        await asyncio.gather(carry(reader, upstream), carry(answers, writer))


async def holder(world):
    return ((await world.get(*LEASE, SYSTEM)) or {}).get("spec", {}).get("holderIdentity")


async def test_one_of_two_replicas_works_and_the_other_takes_over_when_it_leaves(idle_world):
    world = idle_world
    first = world.start_operator()
    await eventually(lambda: first.leading)
    second = world.start_operator()
    await world.apply(cluster(), stream())
    await world.condition("Stream", "orders")
    await eventually(lambda: second.unready() is None)
    assert (second.leading, await holder(world)) == (False, first.identity)

    await world.stop_operator(first)
    await world.apply(stream(partitions=2))
    await world.condition("Stream", "orders")
    assert await holder(world) == second.identity


async def test_a_leader_whose_lease_is_taken_stops_and_writes_nothing_more(world, monkeypatch):
    (replica,) = world.operators
    get, reads = Kube.get, []

    def watched(self, key):
        if self is not world.kube:
            reads.append(key.kind)
        return get(self, key)

    await world.apply(cluster())
    await world.cluster_ready()
    await world.edit(*LEASE, {"spec": {"holderIdentity": "another"}}, SYSTEM)
    await eventually(lambda: not replica.leading)
    before, passes = writes(), metric("reconcile_duration_seconds_count")
    monkeypatch.setattr(Kube, "get", watched)
    await world.apply(stream())
    await world.delete("Service", "demo-kafka")
    # It goes on campaigning, for as long as a leader would take to make several passes.
    await eventually(lambda: reads.count("Lease") >= 10)
    await eventually(lambda: "kopf" not in [thread.name for thread in threading.enumerate()])
    assert (writes(), await holder(world)) == (before, "another")
    assert (set(reads), metric("reconcile_duration_seconds_count")) == ({"Lease"}, passes)
    assert (await world.get("Stream", "orders"))["status"] == {"observedGeneration": -1}
    assert await world.get("Service", "demo-kafka") is None

    await world.edit(*LEASE, {"spec": {"holderIdentity": None}}, SYSTEM)
    await world.condition("Stream", "orders")
    assert await world.get("Service", "demo-kafka")


async def test_a_leader_that_is_cut_off_has_stopped_before_the_next_one_starts(idle_world):
    world, history = idle_world, []

    async def replica(name, kubeconfig):
        async def work():
            history.append(f"{name} starts")
            try:
                await asyncio.Future()
            finally:
                history.append(f"{name} stops")

        credentials = Credentials(str(kubeconfig))
        async with credentials.session() as session:
            kube = Kube(credentials.server, session, APIS)
            await Election(kube, Key(LEASE[0], SYSTEM, LEASE[1]), name, 4, 0.3).run(work)

    async with Link.to(world.plane) as link, asyncio.TaskGroup() as tasks:
        first = tasks.create_task(replica("a", link.kubeconfig))
        await eventually(lambda: history)
        link.open = False
        link.silence()
        second = tasks.create_task(replica("b", world.operator_kubeconfig))
        await eventually(lambda: "b starts" in history)
        assert history[: history.index("b starts")][-1] == "a stops"
        first.cancel()
        second.cancel()


async def test_it_survives_a_restart_of_the_api_server(world):
    await world.apply(cluster(), stream())
    await world.condition("Stream", "orders")
    await asyncio.to_thread(world.plane.server.restart)

    async def applied():
        await world.apply(stream(partitions=2))
        return True

    await eventually(applied, ignoring=(Exception,))
    assert (await world.condition("Stream", "orders"))["status"]["partitions"] == 2
    await world.delete("Service", "demo-kafka")
    await eventually(lambda: world.get("Service", "demo-kafka"))


async def test_a_dead_watch_is_replaced_and_nothing_that_happened_meanwhile_is_missed(idle_world):
    world = idle_world
    async with Link.to(world.plane) as link:
        world.start_operator(kubeconfig=link.kubeconfig, silence=3, request=3)
        await world.apply(cluster(), user())
        await world.condition("StreamUser", "app")
        link.silence()
        await world.delete("StreamUser", "app")
        await world.apply(stream())
        await world.condition("Stream", "orders")

        async def revoked():
            return not (await world.catalog()).users

        await eventually(revoked)
        await world.stop_operator()


async def test_what_vanished_while_the_watches_were_refused_is_noticed(world, caplog):
    await world.apply(cluster(), user())
    await world.condition("StreamUser", "app")
    await world.stop_operator()
    path = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/lakestream-operator:" + SYSTEM
    subjects = (await world.call("GET", path))["subjects"]

    async def bind(to):
        await world.call("PATCH", path, {"subjects": to}, "application/merge-patch+json")

    async with Link.to(world.plane) as link:
        world.start_operator(kubeconfig=link.kubeconfig)
        await world.passes()
        try:
            await bind([])
            may_list = ("auth", "can-i", "list", "streamusers", "--token", world.plane.token())
            until(lambda: world.plane.kubectl(*may_list, check=False).stdout == "no\n")
            link.reset()
            await eventually(lambda: "cannot watch the Kubernetes API" in caplog.text)
            await world.delete("StreamUser", "app")
        finally:
            await bind(subjects)

        async def revoked():
            return not (await world.catalog()).users

        await eventually(revoked)
        await world.stop_operator()


async def test_with_a_list_of_namespaces_it_needs_no_cluster_wide_right(idle_world):
    world, plane = idle_world, idle_world.plane
    values = f"watchNamespaces={{{HOME},shop}},rbac.clusterRoles=false,crds.install=false"
    rendered = plane.helm("template", CHART, "--namespace", "narrow", "--set", values).stdout
    objects = list(filter(None, yaml.safe_load_all(rendered)))
    assert not [body for body in objects if body["kind"].startswith("Cluster")]
    plane.kubectl("apply", "-f", "-", input=as_list(namespace("narrow"), *objects))
    kubeconfig = plane.server.write_kubeconfig(plane.token("narrow"))
    world.start_operator(kubeconfig=kubeconfig, namespaces=(HOME, "shop"), home="narrow")

    far = stream("far", clusterRef={"name": "demo", "namespace": "finance"})
    tenants = [stream(name, name) for name in ("shop", "finance")]
    await world.apply(cluster(allowedNamespaces=["*"]), far, *tenants)
    await world.condition("Stream", "shop", "shop")
    await world.condition("Stream", "far", reason="ClusterNotFound", saying="not watch finance")
    assert (await world.get("Stream", "finance", "finance"))["status"] == {"observedGeneration": -1}


@pytest.mark.parametrize(
    "key",
    [Key("Lease", "kube-system", "any"), Key("Lease", SYSTEM, "other"), Key("Event", HOME, "any")],
    ids=str,
)
async def test_the_chart_grants_no_more_than_is_used(operator_kubeconfig, key):
    credentials = Credentials(str(operator_kubeconfig))
    async with credentials.session() as session:
        kube = Kube(credentials.server, session, APIS)
        for attempt in (
            kube.get(key),
            kube.delete(Key("PersistentVolumeClaim", HOME, "demo-data"), "uid"),
            kube.delete(Key("Stream", HOME, "orders"), "uid"),
            kube.merge(Key("LakestreamCluster", HOME, "demo"), {"spec": {}}),
        ):
            with pytest.raises(KubeError, match="forbidden"):
                await attempt


async def test_the_command_serves_probes_and_metrics_and_gives_up_its_lease_on_sigterm(idle_world):
    world = idle_world
    with OperatorProcess(world.plane, world.http_port) as operator:
        await world.apply(cluster())
        await world.cluster_ready()
        with urllib.request.urlopen(f"http://127.0.0.1:{operator.port}/metrics") as page:  # noqa: ASYNC210
            assert b'lakestream_operator_writes_total{kind="StatefulSet"}' in page.read()
        operator.process.terminate()
        assert operator.process.wait() == 0
        assert await holder(world) is None
        assert "Traceback" not in operator.log()
