"""The Kubernetes API, on plain dictionaries.

The official client finds and refreshes the credentials. Requests go around it: its models cost
more CPU for each object than the API server spends.
"""

import json
import os
import ssl
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import kubernetes
import yaml
from prometheus_client import Counter

from lakestream.api.errors import LakestreamError
from lakestream_operator.plan.workloads.naming import APIS, MANAGER, Body, key_of
from lakestream_operator.resources import Key

_POD_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")

_WRITES = Counter("lakestream_operator_writes_total", "Writes to the Kubernetes API", ["kind"])


class KubeError(LakestreamError):
    """`status` is the HTTP status, or 0 when there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Credentials:
    """From the given kubeconfig, else KUBECONFIG, else the pod, else ~/.kube/config."""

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
            raise KubeError(0, f"cannot find credentials for Kubernetes: {error}") from None
        except OSError as error:
            raise KubeError(0, f"cannot read {error.filename}: {error.strerror}") from None
        except (yaml.YAMLError, ValueError, TypeError, AttributeError, KeyError):
            # The error would quote the file, which holds credentials.
            raise KubeError(0, f"{kubeconfig or '~/.kube/config'} is not a kubeconfig") from None
        self.server: str = config.host.rstrip("/")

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


def collection_path(kind: str, namespace: str | None) -> str:
    version, plural = APIS[kind]
    root = f"/apis/{version}" if "/" in version else f"/api/{version}"
    return f"{root}/namespaces/{namespace}/{plural}" if namespace else f"{root}/{plural}"


class Kube:
    def __init__(self, server: str, session: aiohttp.ClientSession) -> None:
        self._server = server
        self._session = session

    async def get(self, key: Key) -> Body | None:
        try:
            return await self._send("GET", key)
        except KubeError as error:
            if error.status == 404:
                return None
            raise

    async def list(self, kind: str, namespace: str, labels: dict[str, str]) -> Body:
        selector = ",".join(f"{name}={value}" for name, value in labels.items())
        return await self._send("GET", Key(kind, namespace, ""), labelSelector=selector)

    async def create(self, body: Body) -> Body:
        return await self._send("POST", key_of(body)._replace(name=""), body)

    async def replace(self, body: Body) -> Body:
        return await self._send("PUT", key_of(body), body)

    async def apply(self, body: Body) -> Body:
        content = "application/apply-patch+yaml"
        return await self._send("PATCH", key_of(body), body, content, force="true")

    async def merge(self, key: Key, patch: Body) -> Body:
        return await self._send("PATCH", key, patch, "application/merge-patch+json")

    async def patch_status(self, key: Key, steps: Sequence[Body]) -> Body:
        return await self._send("PATCH", key, steps, "application/json-patch+json", "/status")

    async def delete(self, key: Key, uid: str) -> None:
        await self._send("DELETE", key, {"preconditions": {"uid": uid}})

    async def _send(
        self,
        method: str,
        key: Key,
        body: object = None,
        content_type: str = "application/json",
        subresource: str = "",
        **query: str,
    ) -> Body:
        url = self._server + collection_path(key.kind, key.namespace)
        if key.name:
            url += f"/{quote(key.name, safe='')}{subresource}"
        if method != "GET":
            _WRITES.labels(key.kind).inc()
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
            raise KubeError(response.status, f"{key}: {_refusal(answer)}")
        parsed: Body = json.loads(answer)
        return parsed


def _refusal(answer: bytes) -> str:
    try:
        status: Any = json.loads(answer)
        return str(status["message"])
    except (ValueError, KeyError, TypeError):
        return answer[:200].decode(errors="replace").strip()
