"""Finds a cluster on Kubernetes and queries its pods, with nothing but a kubeconfig."""

import base64
import os

import msgspec
from kubernetes import client

from lakestream.api.admin import RedriveAsked, RedriveRequest
from lakestream.api.overview import DeadLetters, Overview, TablePreview
from lakestream.cli.failure import Failure
from lakestream_operator.kube.client import Credentials, NoCredentials
from lakestream_operator.kube.objects import Body
from lakestream_operator.kube.port_forward import TIMEOUT, PodTunnel, explained
from lakestream_operator.plan.workloads import naming
from lakestream_operator.resources import GROUP, VERSION, LakestreamCluster, parse


class RemoteCluster:
    """A cluster on Kubernetes, as the target of `status`, `show` and `dead-letters`."""

    def __init__(self, context: str | None, namespace: str | None, name: str | None) -> None:
        # Always a kubeconfig: in a pod too, this command acts for a person.
        kubeconfig = os.environ.get("KUBECONFIG") or "~/.kube/config"
        try:
            credentials = Credentials(kubeconfig, context)
        except NoCredentials as error:
            raise Failure(
                f"cannot use the kubeconfig ({error.cause}); for a cluster outside Kubernetes, "
                "give --data-dir, or --metadata and --storage"
            ) from None
        self._api = credentials.api_client()
        self._core = client.CoreV1Api(self._api)
        self.cluster = self._find(namespace, name, credentials.namespace)
        self._namespace = self.cluster.metadata.namespace

    def overview(self) -> Overview:
        return msgspec.json.decode(self._admin("/v1/status"), type=Overview)

    def redrive(self, stream: str, table: str = "") -> RedriveAsked:
        answer = self._admin("/v1/redrive", msgspec.json.encode(RedriveRequest(stream, table)))
        return msgspec.json.decode(answer, type=RedriveAsked)

    def preview(self, stream: str, rows: int, table: str = "") -> TablePreview:
        answer = self._run(stream, table, "show", f"--rows={rows}")
        return msgspec.json.decode(answer, type=TablePreview)

    def dead_letters(self, stream: str, table: str = "") -> DeadLetters:
        answer = self._run(stream, table, "dead-letters", "list")
        return msgspec.json.decode(answer, type=DeadLetters)

    def _admin(self, path: str, body: bytes | None = None) -> bytes:
        """Asks the admin API of a ready broker."""
        broker, secret = self._pod("broker"), naming.part(self.cluster, "token").name
        with explained(f"read Secret {secret}"):
            found = self._core.read_namespaced_secret(
                secret, self._namespace, _request_timeout=TIMEOUT
            )
        token = base64.b64decode(found.data["token"]).decode().strip()
        tls = self.cluster.spec.security.tls is not None
        return broker.call(naming.HTTP_PORT, path, token, body, tls=tls)

    def _run(self, stream: str, table: str, *command: str) -> bytes:
        """Runs a command beside a compactor, which alone holds the catalogs' secrets."""
        pod = self._pod("broker" if self.cluster.is_embedded else "compactor")
        chosen = [f"--table={table}"] if table else []
        return pod.run("compactor", "lakestream", *command, *chosen, "--output=json", "--", stream)

    def _find(self, namespace: str | None, name: str | None, home: str) -> LakestreamCluster:
        """The only cluster that fits, looking beyond the context's namespace if that has none."""
        found = self._clusters(namespace or home, name)
        if not found and namespace is None:
            found = self._clusters(None, name)
        if not found:
            place = f"namespace {namespace}" if namespace else "any namespace"
            raise Failure(f"found no LakestreamCluster{f' {name}' if name else ''} in {place}")
        if len(found) > 1:
            names = ", ".join("{namespace}/{name}".format(**body["metadata"]) for body in found)
            raise Failure(f"choose one of {names} with --namespace and --cluster")
        cluster = parse(found[0])
        if not isinstance(cluster, LakestreamCluster):
            raise Failure(f"{cluster.key} is not valid; see its status")
        return cluster

    def _clusters(self, namespace: str | None, name: str | None) -> list[Body]:
        api, plural = client.CustomObjectsApi(self._api), LakestreamCluster.plural
        with explained(f"list {plural}"):
            if namespace:
                listed = api.list_namespaced_custom_object(
                    GROUP, VERSION, namespace, plural, _request_timeout=TIMEOUT
                )
            else:
                listed = api.list_cluster_custom_object(
                    GROUP, VERSION, plural, _request_timeout=TIMEOUT
                )
        return [body for body in listed["items"] if name in (None, body["metadata"]["name"])]

    def _pod(self, component: str) -> PodTunnel:
        labels = naming.selector(self.cluster, component)
        with explained("list pods"):
            pods = self._core.list_namespaced_pod(
                self._namespace,
                label_selector=",".join(map("=".join, labels.items())),
                _request_timeout=TIMEOUT,
            )
        for pod in pods.items:
            states = {each.type: each.status for each in pod.status.conditions or ()}
            if states.get("Ready") == "True" and not pod.metadata.deletion_timestamp:
                return PodTunnel(self._core, self._namespace, pod.metadata.name)
        raise Failure(f"{self.cluster.key} has no ready {component} pod; see its status")
