"""A Kubernetes cluster as its administrator sees it, through kubectl, Helm and the API."""

import asyncio
import contextlib
import json
import subprocess
import sys

from lakestream_operator.kube.client import Credentials, Kube
from lakestream_operator.plan.workloads.naming import APIS, key_of, values_of
from lakestream_operator.resources import KINDS, Key
from tests.support.bodies import ready_condition
from tests.support.manifests import HOME, ROOT
from tests.support.programs import program
from tests.support.servers import Etcd, KubeApiServer, Server
from tests.support.waiting import eventually, until

CHART = ROOT / "charts/lakestream-operator"
SYSTEM = "lakestream-system"


def run(*command, input=None, check=True, **options):
    done = subprocess.run(
        list(map(str, command)), input=input, capture_output=True, text=True, **options
    )
    assert not (check and done.returncode), f"{command}:\n{done.stdout}\n{done.stderr}"
    return done


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def collection_path(kind, namespace):
    return APIS[kind].path(namespace)


def as_list(*bodies):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": bodies})


class ControlPlane:
    """A real API server with the chart installed. Nothing runs pods."""

    def __init__(self, server):
        self.server = server
        self.kubeconfig = server.kubeconfig

    @classmethod
    @contextlib.contextmanager
    def started(cls):
        with Etcd() as etcd, KubeApiServer(etcd) as server:
            plane = cls(server)
            plane.helm("install", "operator", CHART, "--namespace", SYSTEM, "--create-namespace")
            until(lambda: len(plane.served()) == len(KINDS), what="the CRDs")
            yield plane

    def served(self):
        found = self.kubectl("get", "--raw", "/apis/lakestream.io/v1alpha1").stdout
        return [each for each in json.loads(found)["resources"] if "/" not in each["name"]]

    def kubectl(self, *arguments, **options):
        cache = self.server.folder / "kubectl-cache"
        flags = ("--kubeconfig", self.kubeconfig, "--cache-dir", cache)
        return run(program("kubectl"), *flags, *arguments, **options)

    def helm(self, *arguments, **options):
        home = {"HOME": str(self.server.folder), "KUBECONFIG": str(self.kubeconfig)}
        return run(program("helm"), *arguments, env=home, **options)

    def token(self, namespace=SYSTEM):
        """Logs in as the operator that the chart installed in `namespace`."""
        return self.kubectl(
            "-n", namespace, "create", "token", "lakestream-operator"
        ).stdout.strip()

    @contextlib.asynccontextmanager
    async def api(self):
        credentials = Credentials(str(self.kubeconfig))
        async with credentials.session(timeout=300) as session:
            yield Api(credentials.server, session)


class Api:
    """Objects are named by kind, name and namespace."""

    def __init__(self, server, session):
        self._server, self._session = server, session
        self.kube = Kube(server, session, APIS)

    async def call(self, method, path, body=None, content_type="application/json", **query):
        async def attempt():
            async with self._session.request(
                method,
                self._server + path,
                data=body and json.dumps(body),
                params={"fieldManager": "person", **query},
                headers={"Content-Type": content_type},
            ) as response:
                # "Ask again", as kubectl does, while a kind's storage is starting.
                assert response.status not in (429, 503)
                return response.status, await response.json()

        status, answer = await eventually(attempt)
        if status >= 300:
            raise ApiError(answer["message"])
        return answer

    async def apply(self, *bodies, **query):
        for body in bodies:
            key = key_of(body)
            path = f"{collection_path(key.kind, key.namespace)}/{key.name}"
            await self.call(
                "PATCH", path, body, "application/apply-patch+yaml", force="true", **query
            )

    async def get(self, kind, name, namespace=HOME):
        return await self.kube.get(Key(kind, namespace, name))

    async def all(self, kind, namespace=HOME):
        listing = await self.call("GET", collection_path(kind, namespace))
        return [
            {"kind": kind, "apiVersion": APIS[kind].api_version, **item}
            for item in listing["items"]
        ]

    async def edit(self, kind, name, patch, namespace=HOME, subresource=""):
        path = f"{collection_path(kind, namespace)}/{name}{subresource}"
        form = "json" if isinstance(patch, list) else "merge"
        return await self.call("PATCH", path, patch, f"application/{form}-patch+json")

    async def delete(self, kind, name, namespace=HOME):
        await self.call("DELETE", f"{collection_path(kind, namespace)}/{name}")

    async def values(self, name, namespace=HOME):
        return values_of(await self.get("Secret", name, namespace))

    async def gone(self, kind, name, namespace=HOME):
        async def is_gone():
            return await self.get(kind, name, namespace) is None

        await eventually(is_gone, what=f"{kind} {name} to go")

    async def condition(self, kind, name, namespace=HOME, *, reason=None, saying=""):
        """Waits for Ready, or for not Ready with `reason`. Returns the resource."""

        async def reached():
            body = await self.get(kind, name, namespace)
            ready = ready_condition(body)
            assert ready.get("reason" if reason else "status") == (reason or "True"), ready
            assert saying in ready["message"], ready
            return body

        return await eventually(reached, what=f"{kind} {name} to be {reason or 'Ready'}")

    async def roll_out(self, workload):
        """Stands in for the workload's controller."""
        generation, key = workload["metadata"]["generation"], key_of(workload)
        if workload["status"].get("observedGeneration") != generation:
            counts = ("replicas", "updatedReplicas", "readyReplicas", "availableReplicas")
            status = dict.fromkeys(counts, workload["spec"]["replicas"])
            patch = {"status": status | {"observedGeneration": generation}}
            await self.edit(key.kind, key.name, patch, subresource="/status")

    async def watch(self, path, since):
        query = {"watch": "true", "resourceVersion": since, "timeoutSeconds": "20"}
        async with self._session.get(self._server + path, params=query) as response:
            async for line in response.content:
                event = json.loads(line)
                assert event["type"] != "ERROR", event
                yield event["object"]

    async def clear(self, namespaces, kinds):
        """Stands in for the namespace controller."""
        for space in namespaces:
            for body in await self.all("Stream", space):
                await self.edit(
                    "Stream", key_of(body).name, {"metadata": {"finalizers": []}}, space
                )
            await asyncio.gather(
                *(
                    self.call("DELETE", collection_path(kind, space), gracePeriodSeconds="0")
                    for kind in kinds
                )
            )


class OperatorProcess(Server):
    """`lakestream operator` with the chart's rights, for a broker whose HTTP port is given."""

    def __init__(self, plane, http_port):
        super().__init__()
        self.variables = {
            "KUBECONFIG": str(plane.server.write_kubeconfig(plane.token())),
            "LAKESTREAM_NAMESPACE": SYSTEM,
            "LAKESTREAM_IMAGE": "lakestream:1",
            "LAKESTREAM_ADMIN_ADDRESS": f"127.0.0.1:{http_port}",
            "LAKESTREAM_METRICS_PORT": str(self.port),
        }

    def command(self):
        return [sys.executable, "-m", "lakestream_operator", "operator"]

    def answers(self):
        return self._gets("/healthz") and self._gets("/readyz")


class ApiError(Exception):
    """The API server's message."""
