"""Reaches a cluster's pods through the API server, so that a kubeconfig is all it takes."""

import base64
import http.client
import json
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
import urllib3
import websocket
import yaml
from kubernetes import client, config
from kubernetes import stream as sockets

from lakestream.api.overview import Overview, TablePreview
from lakestream.cli.failure import Failure
from lakestream_operator.plan.workloads import naming as objects
from lakestream_operator.resources import GROUP, VERSION, LakestreamCluster, parse

_TIMEOUT = 20
_COMMAND_TIMEOUT = 300


class RemoteCluster:
    def __init__(self, context: str | None, namespace: str | None, name: str | None) -> None:
        path = os.environ.get("KUBECONFIG")
        try:
            self._api = config.new_client_from_config(path, context, persist_config=False)
            contexts, current = config.list_kube_config_contexts(path)
        except (config.ConfigException, yaml.YAMLError, OSError) as error:
            # A YAML error quotes the file, which holds credentials.
            cause = "it is not YAML" if isinstance(error, yaml.YAMLError) else error
            raise Failure(
                f"cannot use the kubeconfig ({cause}); for a cluster outside Kubernetes, "
                "give --data-dir, or --metadata and --storage"
            ) from None
        chosen = next((entry for entry in contexts if entry["name"] == context), current)
        self._api.configuration.retries = 0
        self._core = client.CoreV1Api(self._api)
        self.cluster = self._find(namespace, name, chosen["context"].get("namespace", "default"))
        self._namespace = self.cluster.metadata.namespace

    def overview(self) -> Overview:
        return msgspec.json.decode(self._get("/v1/status"), type=Overview)

    def preview(self, stream: str, rows: int) -> TablePreview:
        answer = self._run("show", "--output=json", f"--rows={rows}", "--", stream)
        return msgspec.json.decode(answer, type=TablePreview)

    def _get(self, path: str) -> bytes:
        """Calls the admin API of a ready broker, through a forwarded port."""
        pod, port = self._pod("broker"), objects.HTTP_PORT
        secret = objects.part(self.cluster, "token").name
        with _explained(f"read Secret {secret}"):
            found = self._core.read_namespaced_secret(
                secret, self._namespace, _request_timeout=_TIMEOUT
            )
        token = base64.b64decode(found.data["token"]).decode().strip()
        with _explained(f"forward a port to pod {pod}"):
            forward = self._core.connect_get_namespaced_pod_portforward
            tunnel = sockets.portforward(forward, pod, self._namespace, ports=str(port))
            connection = http.client.HTTPConnection(pod, port)
            try:
                connection.sock = tunnel.socket(port).dup()
                connection.sock.settimeout(_TIMEOUT)
                if self.cluster.spec.security.tls:
                    # The API server vouches for the pod at the other end, whatever its certificate.
                    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
                    connection.sock = tls.wrap_socket(connection.sock)
                connection.request("GET", path, headers={"Authorization": f"Bearer {token}"})
                response = connection.getresponse()
                answer = response.read()
            finally:
                connection.close()
                tunnel.close()
        if response.status != 200:
            raise Failure(
                f"pod {pod} answered {response.status}: {answer.decode(errors='replace')}"
            )
        return answer

    def _run(self, *arguments: str) -> bytes:
        """Runs `lakestream` beside a compactor, which alone holds the catalogs' secrets."""
        pod = self._pod("broker" if self.cluster.is_embedded else "compactor")
        with _explained(f"run a command in pod {pod}"):
            session = sockets.stream(
                self._core.connect_get_namespaced_pod_exec,
                pod,
                self._namespace,
                container="compactor",
                command=["lakestream", *arguments],
                stdout=True,
                stderr=True,
                binary=True,  # As text, a letter that is split over two frames is lost.
                _preload_content=False,
            )
            session.run_forever(_COMMAND_TIMEOUT)
            if session.is_open():
                session.close()
                raise Failure(f"pod {pod} gave no answer in {_COMMAND_TIMEOUT} s")
            output, errors = session.read_stdout(0), session.read_stderr(0).decode(errors="replace")
            outcome = json.loads(session.read_channel(sockets.ws_client.ERROR_CHANNEL) or "{}")
        if outcome.get("status") != "Success":
            lines = errors.strip().splitlines() or [outcome.get("message", "the connection broke")]
            raise Failure(lines[-1].removeprefix("lakestream: "))
        return bytes(output)

    def _find(self, namespace: str | None, name: str | None, home: str) -> LakestreamCluster:
        """The only cluster that fits, looking beyond the context's namespace if that has none."""
        found = self._clusters(namespace or home, name)
        if not found and namespace is None:
            found = self._clusters(None, name)
        if len(found) != 1:
            names = ", ".join("{namespace}/{name}".format(**body["metadata"]) for body in found)
            raise Failure(
                f"choose one of {names} with --namespace and --cluster"
                if found
                else f"found no LakestreamCluster{f' {name}' if name else ''} in "
                f"{f'namespace {namespace}' if namespace else 'any namespace'}"
            )
        cluster = parse(found[0])
        if not isinstance(cluster, LakestreamCluster):
            raise Failure(f"{cluster.key} is not valid; see its status")
        return cluster

    def _clusters(self, namespace: str | None, name: str | None) -> list[dict[str, Any]]:
        api, plural = client.CustomObjectsApi(self._api), LakestreamCluster.plural
        with _explained(f"list {plural}"):
            if namespace:
                listed = api.list_namespaced_custom_object(
                    GROUP, VERSION, namespace, plural, _request_timeout=_TIMEOUT
                )
            else:
                listed = api.list_cluster_custom_object(
                    GROUP, VERSION, plural, _request_timeout=_TIMEOUT
                )
        return [body for body in listed["items"] if name in (None, body["metadata"]["name"])]

    def _pod(self, component: str) -> str:
        labels = objects.selector(self.cluster, component)
        with _explained("list pods"):
            pods = self._core.list_namespaced_pod(
                self._namespace,
                label_selector=",".join(map("=".join, labels.items())),
                _request_timeout=_TIMEOUT,
            )
        for pod in pods.items:
            ready = any(
                (c.type, c.status) == ("Ready", "True") for c in pod.status.conditions or ()
            )
            if ready and not pod.metadata.deletion_timestamp:
                return str(pod.metadata.name)
        raise Failure(f"{self.cluster.key} has no ready {component} pod; see its status")


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # The client wraps even that.
            raise error.__context__ from None
        cause = str(error.reason).partition(" -+-+- ")[0]  # What follows is the whole response.
        raise Failure(f"cannot {action}: {cause}") from None
    except urllib3.exceptions.MaxRetryError as error:
        raise Failure(f"cannot reach the Kubernetes API server: {error.reason}") from None
    except (OSError, http.client.HTTPException, websocket.WebSocketException) as error:
        raise Failure(f"cannot {action}: {error}") from None
    except urllib3.exceptions.HTTPError as error:
        raise Failure(f"cannot reach the Kubernetes API server: {error}") from None
