"""The client of a cluster's admin API, and the loop that applies a plan through it."""

import importlib.metadata
import logging
import ssl
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import aiohttp
import msgspec

from lakestream.api import admin
from lakestream.api.errors import LakestreamError
from lakestream.api.overview import NO_JOURNAL, JournalStatus
from lakestream.api.units import MIB
from lakestream_operator.plan.engine.convert import Secrets
from lakestream_operator.plan.engine.planner import EnginePlan, Planner
from lakestream_operator.resources import LakestreamCluster, Parsed

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_DISTRIBUTION = "lakestream-operator"
_TIMEOUT = aiohttp.ClientTimeout(total=60, connect=5)
_REQUEST_BYTES = 8 * MIB
# How often one pass plans again. A change can allow another: a dropped topic frees its table.
_ROUNDS = 4


class AdminUnavailable(LakestreamError):
    """The admin API did not answer, or turned the request down."""

    retriable = True


class _NoSuchRoute(AdminUnavailable):
    """The brokers' release is older than the call."""


class AdminApi(Protocol):
    """The calls of the admin API (`/v1`), made over HTTP or on an engine in this process."""

    async def state(self, known: admin.Known) -> admin.Update: ...

    async def apply(self, changes: list[admin.Change], known: admin.Known) -> admin.Update: ...

    async def journal(self) -> JournalStatus: ...


class AdminClient:
    """Reads and changes an engine's state. It keeps the last report, to fetch only what changed."""

    def __init__(self, api: AdminApi) -> None:
        self.api = api
        self.last: admin.Report | None = None
        self.error: str | None = None  # Why the last call failed, if it did.
        self._journal: JournalStatus | None = None

    async def journal(self, *, refresh: bool) -> JournalStatus | None:
        """The journal's state as last read, or None while the engine does not answer."""
        if self.error:
            self._journal = None
        elif refresh or self._journal is None:
            try:
                self._journal = await self.api.journal()
            except LakestreamError:
                self._journal = None
        return self._journal

    async def report(self) -> admin.Report:
        report = self.last and self.last.after(await self.api.state(self.last.known))
        report = report or admin.Report().after(await self.api.state(admin.Known()))
        if report is None:
            raise AdminUnavailable("the engine's report contradicts itself")
        self.last = report
        return report

    async def apply(self, changes: list[admin.Change]) -> admin.Report:
        report = self.last or await self.report()
        for batch in _batches(changes):
            update = await self.api.apply(batch, report.known)
            self.last = report = report.after(update, batch) or await self.report()
        return report


class HttpAdminApi:
    """The admin API of the brokers at one URL. Every failure is an `AdminUnavailable`."""

    def __init__(self, url: str, token: str, tls: ssl.SSLContext | None = None) -> None:
        self._url = url.rstrip("/")
        self._session = aiohttp.ClientSession(
            headers={
                "Authorization": f"Bearer {token}",
                "Content-Type": "application/json",
                # Lets a newer broker answer in a form that this release understands.
                "User-Agent": f"{_DISTRIBUTION}/{importlib.metadata.version(_DISTRIBUTION)}",
            },
            connector=aiohttp.TCPConnector(ssl=tls or True),
            timeout=_TIMEOUT,
        )

    async def state(self, known: admin.Known) -> admin.Update:
        query = {"cluster": known.cluster_id, "since": str(known.version)}
        return await self._call("GET", "/v1/state", admin.Update, params=query)

    async def apply(self, changes: list[admin.Change], known: admin.Known) -> admin.Update:
        body = msgspec.json.encode(admin.ApplyRequest(changes, known))
        return await self._call("POST", "/v1/apply", admin.Update, data=body)

    async def journal(self) -> JournalStatus:
        try:
            return await self._call("GET", "/v1/journal", JournalStatus)
        except _NoSuchRoute:
            return NO_JOURNAL

    async def aclose(self) -> None:
        await self._session.close()

    async def _call(self, method: str, path: str, kind: type[_T], **request: Any) -> _T:
        url = self._url + path
        try:
            async with self._session.request(method, url, **request) as response:
                answer = await response.read()
            if response.status != 200:
                text = answer[:500].decode(errors="replace")
                failure = _NoSuchRoute if response.status == 404 else AdminUnavailable
                raise failure(f"{url} answered {response.status}: {text}")
            return msgspec.json.decode(answer, type=kind)
        except msgspec.ValidationError as error:
            message = f"{url} has an answer of a newer release ({error}); upgrade the operator"
            raise AdminUnavailable(message) from None
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise AdminUnavailable(f"{url}: {str(error) or 'no answer in time'}") from None


async def converge(
    planner: Planner,
    client: AdminClient | None,
    cluster: LakestreamCluster,
    resources: Collection[Parsed],
    secrets: Secrets,
    *,
    refresh: bool,
) -> EnginePlan:
    """Plans and applies changes until none is left, and returns the last plan.

    With `refresh`, it first reads the engine's state again, to find drift. If the engine does not
    answer, the plan keeps its changes and `client.error` has the cause.
    """
    if client is not None:
        try:
            report = client.last
            # A call that failed may still have been carried out.
            if report is None or refresh or client.error:
                report = await client.report()
            client.error = None
            plan = planner.plan(cluster, resources, secrets, report)
            for _ in range(_ROUNDS):
                if not plan.changes:
                    break
                plan = planner.plan(cluster, resources, secrets, await client.apply(plan.changes))
            return plan
        except LakestreamError as error:
            if client.error != str(error):
                message = "%s: cannot apply its resources, and will retry: %s"
                logger.warning(message, cluster.key, error)
            client.error = str(error)
    plan = planner.plan(cluster, resources, secrets, client.last if client else None)
    # The report may be stale and cannot prove that a topic is gone, so finalizers ignore it.
    if any(resource.metadata.deletion_timestamp for resource in resources):
        return replace(plan, finalizers=planner.plan(cluster, resources, secrets, None).finalizers)
    return plan


def _batches(changes: list[admin.Change]) -> Iterator[list[admin.Change]]:
    batch: list[admin.Change] = []
    size = 0
    for change in changes:
        if len(batch) == admin.MAX_CHANGES or size > _REQUEST_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(change)
        size += len(msgspec.json.encode(change))
    if batch:
        yield batch
