"""The operator between a real API server and a real broker, all but the server in this process.

`World` stands in for the controllers and the kubelet: it reports workloads as rolled out, and runs
one broker with the token and the certificate that the cluster's pods would have.
"""

import asyncio
import contextlib
from dataclasses import replace

import aiohttp
from prometheus_client import REGISTRY

from lakestream.roles.broker import running_broker
from lakestream.roles.settings import BrokerSettings
from lakestream_operator.controller.cache import WATCHED
from lakestream_operator.controller.reconciler import Intervals, Settings
from lakestream_operator.controller.replica import Replica
from lakestream_operator.kube.client import Credentials, KubeError
from lakestream_operator.plan.workloads.naming import APIS, Installation
from tests.support.kubernetes import SYSTEM, Api, ApiError
from tests.support.manifests import HOME
from tests.support.waiting import eventually, free_port

NAMESPACES = (HOME, "shop", "finance")
# A lease that no load on the test machine can make its holder lose.
QUICK = Intervals(poll=0.3, retry=0.1, lease=300)


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"lakestream_operator_{name}", labels) or 0


def writes():
    """The operator's write requests so far, apart from its Lease and Events."""
    return sum(metric("writes_total", kind=kind) for kind in APIS if kind not in ("Lease", "Event"))


class World(Api):
    @classmethod
    @contextlib.asynccontextmanager
    async def opened(cls, plane, operator_kubeconfig, engine, folder):
        credentials = Credentials(str(plane.kubeconfig))
        async with credentials.session(timeout=300) as session:
            world = cls(credentials.server, session)
            world.plane, world.engine, world.folder = plane, engine, folder
            world.operator_kubeconfig = operator_kubeconfig
            world.http_port, world.kafka_port = free_port(), free_port()
            world.operators, world.pods_run = {}, True
            kubelet = asyncio.create_task(world._run_pods())
            try:
                yield world
            finally:
                try:
                    for replica in list(world.operators):
                        await world.stop_operator(replica)
                    await _stop(kubelet)
                finally:
                    await world.clear(NAMESPACES, (*WATCHED, "Event"))
                    await world.clear([SYSTEM], ["Lease"])

    def start_operator(
        self, *, kubeconfig=None, image="lakestream:1", namespaces=(), home=SYSTEM, **intervals
    ):
        settings = Settings(
            Installation(image, home),
            namespaces,
            lambda cluster: f"127.0.0.1:{self.http_port}",
            replace(QUICK, **intervals),
        )
        replica = Replica(Credentials(str(kubeconfig or self.operator_kubeconfig)), settings)
        self.operators[replica] = asyncio.create_task(replica.run())
        return replica

    async def stop_operator(self, replica=None):
        await _stop(self.operators.pop(replica or next(iter(self.operators))))

    async def passes(self, count=3):
        """Waits until whole passes have run, so that what did not happen can be asserted."""
        start = metric("reconciles_total", outcome="success")
        await eventually(lambda: metric("reconciles_total", outcome="success") > start + count)

    async def cluster_ready(self):
        return await self.condition("LakestreamCluster", "demo")

    async def catalog(self):
        await self.engine.catalog.refresh()
        return self.engine.catalog.current

    async def _run_pods(self):
        running = None
        async with contextlib.AsyncExitStack() as broker:
            while True:
                await asyncio.sleep(0.1)
                with contextlib.suppress(KubeError, ApiError, OSError, aiohttp.ClientError):
                    if not self.pods_run or not (brokers := await self.all("StatefulSet")):
                        continue
                    settings = await self._broker_settings(brokers[0]["spec"]["template"]["spec"])
                    if settings and settings != running:
                        await broker.aclose()
                        await broker.enter_async_context(running_broker(self.engine, settings))
                        running = settings
                    for workload in (*brokers, *await self.all("Deployment")):
                        await self.roll_out(workload)

    async def _broker_settings(self, pod):
        variables = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
        tls_dir = None
        for volume in pod["volumes"]:
            if volume["name"] == "lakestream-tls":
                tls_dir = self.folder
                for name, content in (await self.values(volume["secret"]["secretName"])).items():
                    (tls_dir / name).write_bytes(content)
        token = (await self.values("demo-admin")).get("token")
        return token and BrokerSettings(
            id=0,
            host="127.0.0.1",
            kafka_port=self.kafka_port,
            http_port=self.http_port,
            admin_token=token.decode(),
            tls_dir=tls_dir,
            authentication=variables["LAKESTREAM_AUTHENTICATION"] != "NONE",
        )


async def _stop(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task
