"""Watches Kubernetes objects with kopf. This is the only module that knows kopf.

kopf stores nothing on objects and holds no finalizer. It runs on a thread with its own loop, since
the only way to stop it after a failure is to cancel every task.

Its requests pass through `_Middleware`, which does two things that kopf cannot. It reports whole
listings, so that the cache knows when it is complete and what vanished while a watch was down. And
it asks for some kinds' metadata only, so that this process never holds every Secret of the cluster.
"""

import asyncio
import contextlib
import importlib
import json
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, Protocol, cast

import aiohttp
import kopf

from lakestream.runtime.backoff import Backoff
from lakestream_operator.kube.client import Credentials
from lakestream_operator.kube.objects import MANAGER, ApiResource, Body

logger = logging.getLogger(__name__)

_KOPF_RUNNER = "kopf._core.reactor.running"  # Its logger warns that kopf is embedded.
_KOPF_SETTINGS = {
    "scanning.disabled": True,
    "posting.enabled": False,
    "process.ultimate_exiting_timeout": None,
    # kopf strips its finalizer from what it watches, and other operators use the default name.
    "persistence.finalizer": "lakestream.io/unused",
    "queueing.idle_timeout": 0.05,
    "networking.connect_timeout": 5,
    "networking.request_timeout": 60,
    "networking.error_backoffs": (0.5, 1),
    "watching.chunk_size": 500,
    "watching.server_timeout": 300,
    "watching.client_timeout": 310,
}

# Assigning to a setting that kopf has dropped would succeed and do nothing, so look for each one.
try:
    importlib.import_module(_KOPF_RUNNER)
    attrgetter("spawn_tasks", "AiohttpSession")(kopf)
    attrgetter(*_KOPF_SETTINGS)(kopf.OperatorSettings())
    attrgetter("inactivity_timeout", "label_selectors")(kopf.OperatorSettings().watching)
except (ImportError, AttributeError) as error:
    raise ImportError(f"this kopf is not supported ({error}); install kopf 1.45") from None
logging.getLogger(_KOPF_RUNNER).setLevel(logging.ERROR)

_RESTART = Backoff(1, factor=1)
_DISCOVERY_SECONDS = 10
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
# Asks for a listing as a Table: it has the version, which is all we need, and no items for kopf.
_NO_ITEMS = "application/json;as=Table;g=meta.k8s.io;v=v1"


@dataclass(frozen=True)
class WatchedKinds:
    """The kinds to watch, grouped by how much of them the observer needs."""

    apis: Mapping[str, ApiResource]
    whole: Collection[str]  # Every object, in listings and in events.
    metadata_only: Collection[str]  # Only the metadata, in events.
    labelled: Collection[str]  # Only the objects that match `label_selector`, in events.
    label_selector: str

    def __iter__(self) -> Iterator[str]:
        return iter((*self.whole, *self.metadata_only, *self.labelled))

    def kopf_selector(self, kind: str) -> tuple[str, str, str]:
        group, _, version = self.apis[kind].api_version.rpartition("/")
        return group, version, self.apis[kind].plural


class Observer(Protocol):
    """Is told of listings and events, on the loop that runs `Watches`."""

    def listed(self, kind: str, namespace: str | None, bodies: list[Body], version: str) -> None:
        """A kind was listed at `version`. `bodies` is empty unless the kind is watched whole."""

    def changed(self, kind: str, body: Body, deleted: bool) -> None: ...


class Watches:
    """Keeps every watch running. `complete` is set once each kind has been listed."""

    def __init__(
        self,
        credentials: Credentials,
        kinds: WatchedKinds,
        namespaces: Sequence[str],
        observer: Observer,
        silence: float,
    ) -> None:
        self._credentials, self._kinds, self._namespaces = credentials, kinds, namespaces
        self._observer, self._silence = observer, silence
        self._scopes: dict[str, tuple[str, str | None]] = {
            kinds.apis[kind].path(namespace): (kind, namespace)
            for kind in kinds
            for namespace in namespaces or (None,)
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
            await _RESTART.sleep()

    async def _watch(self) -> None:
        loop = asyncio.get_running_loop()
        ended: Future[None] = Future()  # cancelled from here, or failed from kopf's thread

        def hand_over(call: Callable[..., None], *arguments: object) -> None:
            if not ended.done():
                loop.call_soon_threadsafe(call, *arguments)

        on_listing = partial(hand_over, self._listed)
        middleware = _Middleware(self._kinds, self._scopes, on_listing)
        work = self._kopf(middleware, partial(hand_over, self._observer.changed), ended)
        threading.Thread(target=asyncio.run, args=[work], name="kopf", daemon=True).start()
        failure = asyncio.wrap_future(ended)
        try:
            while not (await asyncio.wait([failure], timeout=_DISCOVERY_SECONDS))[0]:
                # kopf looks the kinds up once, and passes over those that it does not find.
                if middleware.asked and (missing := self._scopes.keys() - middleware.asked):
                    kinds = ", ".join(sorted({self._scopes[path][0] for path in missing}))
                    raise LookupError(f"it does not serve {kinds}; install the CRDs")
            failure.result()
        finally:
            ended.cancel()

    def _listed(self, path: str, bodies: list[Body], version: str) -> None:
        self._observer.listed(*self._scopes[path], bodies, version)
        self._unlisted.discard(path)
        if not self._unlisted:
            self.complete.set()

    async def _kopf(
        self, middleware: "_Middleware", on_change: Callable[..., None], ended: Future[None]
    ) -> None:
        sessions: list[aiohttp.ClientSession] = []
        registry = kopf.OperatorRegistry()

        # `param` is the kind.
        async def on_event(event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
            # A listing's items have no type. Pods pass even so, as one may be waiting already.
            if event["type"] is not None or param == "Pod":
                on_change(param, event["object"], event["type"] == "DELETED")

        for kind in self._kinds:
            selector = self._kinds.kopf_selector(kind)
            kopf.on.event(*selector, registry=registry, id=kind, param=kind)(on_event)

        @kopf.on.login(registry=registry)
        async def login(**_: Any) -> kopf.AiohttpSession:
            sessions.append(session := self._credentials.session(middleware.send))
            return kopf.AiohttpSession(server=self._credentials.server, aiohttp_session=session)

        try:
            tasks = await kopf.spawn_tasks(
                registry=registry,
                settings=self._settings(),
                standalone=True,
                identity=cast(Any, MANAGER),  # Its default needs a user name; a pod has none.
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

    def _settings(self) -> kopf.OperatorSettings:
        kinds, settings = self._kinds, kopf.OperatorSettings()
        for path, value in _KOPF_SETTINGS.items():
            section, name = path.split(".")
            setattr(getattr(settings, section), name, value)
        settings.watching.inactivity_timeout = self._silence
        for kind in kinds.labelled:
            settings.watching.label_selectors[kinds.kopf_selector(kind)] = kinds.label_selector
        return settings


@dataclass
class _Middleware:
    kinds: WatchedKinds
    scopes: dict[str, tuple[str, str | None]]  # The kind and namespace of each URL path.
    on_listing: Callable[[str, list[Body], str], None]
    asked: frozenset[str] = frozenset()  # The paths that kopf has requested.
    _pages: dict[str, list[Body]] = field(default_factory=dict)

    async def send(
        self, request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        # The server's address may have a path of its own.
        path = next((path for path in self.scopes if request.url.path.endswith(path)), None)
        if path is None:
            return await send(request)
        self.asked |= {path}
        kind, watching = self.scopes[path][0], "watch" in request.url.query
        if kind in self.kinds.metadata_only:
            request.headers["Accept"] = _METADATA if watching else _NO_ITEMS
        response = await send(request)
        if not watching and response.status == 200:
            page = json.loads(await response.read())
            if "continue" not in request.url.query:
                self._pages[path] = []
            for body in page["items"] if kind in self.kinds.whole else ():
                body["metadata"].pop("managedFields", None)
                body["metadata"].pop("annotations", None)
                self._pages[path].append(body)
            if not page["metadata"].get("continue"):
                self.on_listing(path, self._pages.pop(path), page["metadata"]["resourceVersion"])
        return response
