"""The operator's calls to a cluster's pods: to the admin API, and to ask why a pod is not ready."""

import asyncio
import ssl
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from lakestream_operator.admin_client import AdminClient, HttpAdminApi
from lakestream_operator.kube.objects import Body
from lakestream_operator.plan.workloads.credentials import AdminLogin, TlsConfig
from lakestream_operator.plan.workloads.health import unready_containers
from lakestream_operator.plan.workloads.naming import http_url
from lakestream_operator.resources import Key, LakestreamCluster

# Gives the host:port of a cluster's admin API, for an operator that cannot reach its Service.
Address = Callable[[Key], str]

_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=2)
_MAX_PROBES = 8


class AdminConnection:
    """Keeps one admin client for as long as the address, token and certificate stay the same."""

    def __init__(self, address: Address | None) -> None:
        self._address = address
        self._target: tuple[str, AdminLogin] | None = None
        self._api: HttpAdminApi | None = None

    async def client(self, cluster: LakestreamCluster, login: AdminLogin) -> AdminClient:
        url = http_url(cluster)
        if self._address:
            url = urlsplit(url)._replace(netloc=self._address(cluster.key)).geturl()
        if self._api is None or self._target != (url, login):
            await self.close()
            self._api = HttpAdminApi(url, login.token, _tls_context(login.tls))
            self._target, self._client = (url, login), AdminClient(self._api)
        return self._client

    async def close(self) -> None:
        api, self._api = self._api, None
        if api:
            await api.aclose()


def _tls_context(tls: TlsConfig | None) -> ssl.SSLContext | None:
    if tls is None:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if tls.names_the_service:
        context.load_verify_locations(cadata=(tls.authority + tls.chain).decode())
    else:
        # A certificate for outside names only: accept that very certificate, under any name.
        context.check_hostname = False
        leaf, end, _ = tls.chain.decode().partition("-----END CERTIFICATE-----")
        context.load_verify_locations(cadata=leaf + end)
    return context


async def unready_reasons(pods: Sequence[Body]) -> dict[tuple[str, str], str]:
    """What /readyz says in each container that runs but is not ready, by pod and container."""
    found: dict[tuple[str, str], str] = {}

    async def ask(pod: str, container: str, address: str, port: int) -> None:
        url = URL.build(scheme="http", host=address, port=port, path="/readyz")
        try:
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 503:
                    text = await response.content.read(1000)
                    found[pod, container] = text.decode(errors="replace").strip()
        except (aiohttp.ClientError, TimeoutError):
            pass  # It is still starting.

    # GC goes first: it alone knows how a recovery goes.
    in_order = sorted(unready_containers(pods), key=lambda target: target[1] != "gc")
    if targets := in_order[:_MAX_PROBES]:
        async with aiohttp.ClientSession(timeout=_PROBE_TIMEOUT) as session:
            await asyncio.gather(*(ask(*target) for target in targets))
    return found
