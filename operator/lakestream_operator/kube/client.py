"""Reads and writes Kubernetes objects, as plain dictionaries.

The official client finds and refreshes the credentials, but aiohttp sends the requests: the
official models cost more CPU for each object than the API server spends.
"""

import json
import os
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import aiohttp
import kubernetes
import yaml
from prometheus_client import Counter

from lakestream.api.errors import LakestreamError
from lakestream_operator.kube.objects import MANAGER, ApiResource, Body, ObjectKey

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

_WRITES = Counter("lakestream_operator_writes_total", "Writes to the Kubernetes API", ["kind"])


class KubeError(LakestreamError):
    """A call to Kubernetes failed. `status` is the API server's HTTP status, or 0 if none."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class NoCredentials(KubeError):
    """The credentials could not be loaded. `cause` says why, and never quotes the kubeconfig."""

    def __init__(self, message: str, cause: object) -> None:
        super().__init__(0, message)
        self.cause = cause


class Credentials:
    """Logs in with the given kubeconfig, else KUBECONFIG, else the pod's, else ~/.kube/config."""

    def __init__(self, kubeconfig: str | None = None, context: str | None = None) -> None:
        self._config = config = kubernetes.client.Configuration()
        kubeconfig = kubeconfig or os.environ.get("KUBECONFIG")
        try:
            if not kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
                kubernetes.config.load_incluster_config(config)
                self.namespace = _POD_NAMESPACE.read_text().strip()
            else:
                kubernetes.config.load_kube_config(kubeconfig, context, config, False)
                contexts, current = kubernetes.config.list_kube_config_contexts(kubeconfig)
                chosen = next((each for each in contexts if each["name"] == context), current)
                self.namespace = chosen["context"].get("namespace", "default")
        except kubernetes.config.ConfigException as error:
            raise NoCredentials(f"cannot find credentials for Kubernetes: {error}", error) from None
        except OSError as error:
            raise NoCredentials(f"cannot read {error.filename}: {error.strerror}", error) from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError):
            # The error would quote the file, which holds credentials.
            message = f"{kubeconfig or '~/.kube/config'} is not a kubeconfig"
            raise NoCredentials(message, "it is not YAML") from None
        self.server: str = config.host.rstrip("/")

    def api_client(self) -> kubernetes.client.ApiClient:
        return kubernetes.client.ApiClient(self._config)

    def session(
        self, *middlewares: aiohttp.ClientMiddlewareType, timeout: float = 30
    ) -> aiohttp.ClientSession:
        config = self._config
        tls = ssl.create_default_context(cafile=config.ssl_ca_cert)
        # Many clusters' authorities predate the extensions that strict checking asks for.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if config.cert_file:
            tls.load_cert_chain(config.cert_file, config.key_file)
        if not config.verify_ssl:
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=tls, limit=0, keepalive_timeout=timeout / 2),
            headers={"User-Agent": MANAGER},
            middlewares=(*middlewares, self._authenticate),
            proxy=config.proxy,
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=5),
        )

    async def _authenticate(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        if token := self._config.get_api_key_with_prefix("BearerToken"):
            request.headers["Authorization"] = token.strip()
        request.server_hostname = self._config.tls_server_name
        return await send(request)


class Kube:
    """Sends requests to the API server, for the kinds in `apis`. A failure is a `KubeError`."""

    def __init__(
        self, server: str, session: aiohttp.ClientSession, apis: Mapping[str, ApiResource]
    ) -> None:
        self._server, self._session, self._apis = server, session, apis

    async def get(self, key: ObjectKey) -> Body | None:
        try:
            return await self._send("GET", key)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: str, namespace: str, labels: dict[str, str]) -> Body:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return await self._send("GET", (kind, namespace, ""), labelSelector=selector)

    async def create(self, body: Body) -> Body:
        kind, namespace, _ = _key_of(body)
        return await self._send("POST", (kind, namespace, ""), body)

    async def replace(self, body: Body) -> Body:
        return await self._send("PUT", _key_of(body), body)

    async def apply(self, body: Body) -> Body:
        content = "application/apply-patch+yaml"
        return await self._send("PATCH", _key_of(body), body, content, force="true")

    async def merge(self, key: ObjectKey, patch: Body) -> Body:
        return await self._send("PATCH", key, patch, "application/merge-patch+json")

    async def patch_status(self, key: ObjectKey, steps: Sequence[Body]) -> Body:
        return await self._send("PATCH", key, steps, "application/json-patch+json", "/status")

    async def delete(self, key: ObjectKey, uid: str) -> None:
        await self._send("DELETE", key, {"preconditions": {"uid": uid}})

    async def _send(
        self,
        method: str,
        key: ObjectKey,
        body: object = None,
        content_type: str = "application/json",
        subresource: str = "",
        **query: str,
    ) -> Body:
        kind, namespace, name = key
        url = self._server + self._apis[kind].path(namespace)
        if name:
            url += f"/{quote(name, safe='')}{subresource}"
        if method != "GET":
            _WRITES.labels(kind).inc()
            query["fieldManager"] = MANAGER
        data = None if body is None else json.dumps(body, ensure_ascii=False).encode()
        try:
            async with self._session.request(
                method, url, params=query, data=data, headers={"Content-Type": content_type}
            ) as response:
                answer = await response.read()
        except (TimeoutError, aiohttp.ClientError) as error:
            cause = str(error) or "no answer in time"
            raise KubeError(0, f"cannot reach the Kubernetes API: {cause}") from None
        if response.status >= 300:
            raise KubeError(response.status, f"{kind} {namespace}/{name}: {_message_of(answer)}")
        parsed: Body = json.loads(answer)
        return parsed


def _key_of(body: Body) -> ObjectKey:
    return body["kind"], body["metadata"].get("namespace", ""), body["metadata"]["name"]


def _message_of(answer: bytes) -> str:
    try:
        return str(json.loads(answer)["message"])
    except (ValueError, KeyError, TypeError):
        return answer[:200].decode(errors="replace").strip()
