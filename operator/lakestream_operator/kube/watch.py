"""kopf, used only to watch: it stores nothing on objects and holds no finalizer.

kopf runs on a thread with its own loop: after a failure, ending it takes cancelling every task.
Its session passes through `_Relay`, which does two things that kopf cannot. It reports whole
listings, so that the cache knows when it is complete and what vanished while a watch was down.
And it asks only for the metadata of the kinds that resources refer to, so that this process never
holds every Secret of the cluster.
"""

import asyncio
import contextlib
import json
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, cast

import aiohttp
import kopf

from lakestream_operator.kube.client import Credentials, collection_path
from lakestream_operator.plan.workloads.naming import APIS, MANAGED_BY, MANAGER, Body
from lakestream_operator.resources import GROUP, KINDS

logger = logging.getLogger(__name__)
logging.getLogger("kopf._core.reactor.running").setLevel(logging.ERROR)  # warns of being embedded

REFERENCED = ("Secret", "ConfigMap", "ServiceAccount")
LABELLED = (
    "Deployment",
    "NetworkPolicy",
    "PersistentVolumeClaim",
    "Pod",
    "PodDisruptionBudget",
    "Service",
    "StatefulSet",
)
WATCHED = (*KINDS, *REFERENCED, *LABELLED)

_DISCOVERY_SECONDS = 10
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
# A table has the listing's version, which is all that is needed, and no items for kopf to handle.
_NO_ITEMS = "application/json;as=Table;g=meta.k8s.io;v=v1"

HandOver = Callable[..., None]


class Observer(Protocol):
    def listed(
        self, kind: str, namespace: str | None, bodies: Sequence[Body], version: str
    ) -> None:
        """All that exist at `version`, for our own kinds. For the others only the fact counts."""

    def changed(self, kind: str, body: Body, deleted: bool) -> None: ...


class Watches:
    def __init__(
        self,
        credentials: Credentials,
        namespaces: Sequence[str],
        observer: Observer,
        silence: float,
    ) -> None:
        self._credentials = credentials
        self._namespaces = namespaces
        self._observer = observer
        self._silence = silence
        spaces: Sequence[str | None] = namespaces
        self._scopes = {
            collection_path(kind, namespace): (kind, namespace)
            for kind in WATCHED
            for namespace in spaces or [None]
        }
        self._unlisted = set(self._scopes)
        self.complete = asyncio.Event()
        self.unready_reason = "the first listing is under way"

    async def run(self) -> None:
        while True:
            try:
                await self._watch()
            except Exception as error:
                self.unready_reason = f"cannot watch the Kubernetes API: {error}"
                logger.error("%s; trying again", self.unready_reason)
            await asyncio.sleep(1)

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        ended: Future[None] = Future()  # cancelled from here, or failed from kopf's thread

        def hand_over(call: Callable[..., None], *arguments: object) -> None:
            if not ended.done():
                loop.call_soon_threadsafe(call, *arguments)

        relay = _Relay(self._scopes, lambda *listing: hand_over(self._listed, *listing))
        work = self._kopf(relay, hand_over, ended)
        threading.Thread(target=asyncio.run, args=[work], name="kopf", daemon=True).start()
        failure = asyncio.wrap_future(ended)
        try:
            while not (await asyncio.wait([failure], timeout=_DISCOVERY_SECONDS))[0]:
                # kopf looks the kinds up once, and passes over those that it does not find.
                if relay.asked and (missing := self._scopes.keys() - relay.asked):
                    kinds = ", ".join(sorted({self._scopes[path][0] for path in missing}))
                    raise LookupError(f"it does not serve {kinds}; install the CRDs")
            failure.result()
        finally:
            ended.cancel()

    def _listed(self, path: str, bodies: Sequence[Body], version: str) -> None:
        self._observer.listed(*self._scopes[path], bodies, version)
        self._unlisted.discard(path)
        if not self._unlisted:
            self.complete.set()

    async def _kopf(self, relay: "_Relay", hand_over: HandOver, ended: Future[None]) -> None:
        sessions: list[aiohttp.ClientSession] = []
        registry = _registry(lambda *event: hand_over(self._observer.changed, *event))

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            sessions.append(session := self._credentials.session(relay.send))
            return kopf.AiohttpSession(server=self._credentials.server, aiohttp_session=session)

        try:
            tasks = await kopf.spawn_tasks(
                registry=registry,
                settings=_settings(self._silence),
                standalone=True,
                identity=cast(Any, MANAGER),  # else it wants a user name, and a pod may have none
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
            )
            stopped = asyncio.wrap_future(ended)
            done, _ = await asyncio.wait([*tasks, stopped], return_when=asyncio.FIRST_COMPLETED)
            if not stopped.done():
                raise done.pop().exception() or RuntimeError("kopf has stopped")
        except Exception as error:
            with contextlib.suppress(InvalidStateError):
                ended.set_exception(error)
        finally:
            asyncio.get_running_loop().set_exception_handler(lambda *_: None)
            while rest := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in rest:
                    task.cancel()
                await asyncio.wait(rest, timeout=0.1)
            for session in sessions:
                await session.close()


def _registry(on_change: Callable[[str, Any, bool], None]) -> kopf.OperatorRegistry:
    registry = kopf.OperatorRegistry()

    def subscribe(kind: str) -> None:
        @kopf.on.event(*_selector(kind), registry=registry, id=kind)
        async def on_event(event: kopf.RawEvent, **_: Any) -> None:
            if event["type"] is not None or kind == "Pod":  # None: part of a listing
                on_change(kind, event["object"], event["type"] == "DELETED")

    for kind in WATCHED:
        subscribe(kind)
    return registry


def _settings(silence: float) -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.process.ultimate_exiting_timeout = None
    # kopf strips its finalizer from what it watches, and the default name is other operators'.
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.queueing.idle_timeout = 0.05
    settings.networking.connect_timeout = 5
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = (0.5, 1)
    settings.watching.chunk_size = 500
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 310
    settings.watching.inactivity_timeout = silence
    for kind in LABELLED:
        settings.watching.label_selectors[_selector(kind)] = f"{MANAGED_BY}={MANAGER}"
    return settings


def _selector(kind: str) -> tuple[str, str, str]:
    version, plural = APIS[kind]
    group, _, version = version.rpartition("/")
    return group, version, plural


class _Relay:
    def __init__(
        self,
        scopes: dict[str, tuple[str, str | None]],
        on_listing: Callable[[str, list[Body], str], None],
    ) -> None:
        self._scopes = scopes
        self._on_listing = on_listing
        self._pages: dict[str, list[Body]] = {}
        self.asked: frozenset[str] = frozenset()

    async def send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # The server's address may have a path of its own.
        path = next((path for path in self._scopes if request.url.path.endswith(path)), None)
        if path is None:
            return await send(request)
        self.asked |= {path}
        kind, watching = self._scopes[path][0], "watch" in request.url.query
        if kind in REFERENCED:
            request.headers["Accept"] = _METADATA if watching else _NO_ITEMS
        response = await send(request)
        if not watching and response.status == 200:
            page = json.loads(await response.read())
            if "continue" not in request.url.query:
                self._pages[path] = []
            for body in page["items"] if kind in KINDS else ():
                body["metadata"].pop("managedFields", None)
                body["metadata"].pop("annotations", None)
                self._pages[path].append(body)
            if not page["metadata"].get("continue"):
                self._on_listing(path, self._pages.pop(path), page["metadata"]["resourceVersion"])
        return response
