"""The operator's cache of Kubernetes objects.

Every Lakestream resource is held, since a plan must see all that compete for a topic or a table.
Any other object is read when a cluster needs it, and kept until a watch says that it changed.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from lakestream.runtime.tasks import map_bounded
from lakestream_operator.kube.client import Kube
from lakestream_operator.kube.objects import MANAGER, Body
from lakestream_operator.kube.watch import WatchedKinds
from lakestream_operator.plan.conditions import Condition
from lakestream_operator.plan.workloads.naming import APIS, MANAGED_BY, key_of
from lakestream_operator.resources import KINDS, Key, Parsed, parse

Wake = Callable[[Key], None]

WATCHED = WatchedKinds(
    APIS,
    whole=KINDS,
    # Users' resources refer to these, so they carry no label of the operator's.
    metadata_only=("Secret", "ConfigMap", "ServiceAccount"),
    labelled=(
        *("Deployment", "StatefulSet", "Pod", "PodDisruptionBudget"),
        *("NetworkPolicy", "PersistentVolumeClaim", "Service"),
    ),
    label_selector=f"{MANAGED_BY}={MANAGER}",
)

_READERS = 8
_REMEMBERED_DELETIONS = 10_000


class DesiredStatus(NamedTuple):
    """What the last pass decided for one generation of a resource. None leaves that part alone."""

    condition: Condition | None = None
    generation: int = 0
    holds_finalizer: bool | None = None


@dataclass(slots=True, eq=False)
class CachedResource:
    """One resource and the state of its status. It is the same object for as long as the uid is."""

    resource: Parsed
    version: str
    finalizers: list[str]
    status: Body
    desired: DesiredStatus = field(default_factory=DesiredStatus)
    in_sync: bool = False  # The object already shows what is desired.
    written_at: float = -math.inf


class ResourceCache:
    """Holds every Lakestream resource, by cluster, and wakes a cluster when one changes."""

    def __init__(self, wake: Wake) -> None:
        self._wake = wake
        self._by_key: dict[Key, CachedResource] = {}
        self._by_cluster: dict[Key, dict[Key, CachedResource]] = {}
        # The versions at which resources were seen to be absent, so that older events are ignored.
        self._listed_at: dict[tuple[str, str | None], int] = {}
        self._deleted_at: dict[Key, int] = {}

    def __iter__(self) -> Iterator[CachedResource]:
        return iter(self._by_key.values())

    def of_cluster(self, cluster: Key) -> dict[Key, CachedResource]:
        """The cluster itself, if it exists, and everything that refers to it."""
        return dict(self._by_cluster.get(cluster, {}))

    def has_cluster(self, cluster: Key) -> bool:
        return cluster in self._by_cluster

    def is_current(self, cached: CachedResource) -> bool:
        return self._by_key.get(cached.resource.key) is cached

    def listed(self, kind: str, namespace: str | None, bodies: list[Body], version: str) -> None:
        self._listed_at[kind, namespace] = int(version)

        def in_scope(key: Key) -> bool:
            return key.kind == kind and namespace in (None, key.namespace)

        # After a restore of etcd, versions start again from lower ones.
        self._deleted_at = {key: at for key, at in self._deleted_at.items() if not in_scope(key)}
        present = {key_of(body) for body in bodies}
        for key in list(self._by_key):
            if in_scope(key) and key not in present:
                self._remove(key)
        for body in bodies:
            self._store(body)

    def changed(self, body: Body, deleted: bool = False) -> None:
        """Takes in a watch event or the answer to a write, unless the cache has something newer.

        They may arrive in either order, after a newer listing, or after the events of a later
        object with the same name.
        """
        key, version = key_of(body), int(body["metadata"]["resourceVersion"])
        cached = self._by_key.get(key)
        if deleted:
            if cached and cached.resource.metadata.uid == body["metadata"]["uid"]:
                self._remove(key)
            self._deleted_at[key] = max(version, self._deleted_at.pop(key, 0))
            if len(self._deleted_at) > _REMEMBERED_DELETIONS:
                del self._deleted_at[next(iter(self._deleted_at))]
        elif version > (int(cached.version) if cached else self._absent_at(key)):
            self._store(body)

    def _absent_at(self, key: Key) -> int:
        listings = (self._listed_at.get((key.kind, scope), 0) for scope in (None, key.namespace))
        return max(self._deleted_at.get(key, 0), *listings)

    def _store(self, body: Body) -> None:
        key, metadata = key_of(body), body["metadata"]
        cached = self._by_key.get(key)
        revision = metadata["generation"], metadata.get("deletionTimestamp")
        if cached is None or (known := cached.resource.metadata).uid != metadata["uid"]:
            cached = CachedResource(parse(body), "", [], {})
            self._index(cached)
        elif (known.generation, known.deletion_timestamp) != revision:
            self._remove(key)
            cached.resource = parse(body)
            self._index(cached)
        cached.version, cached.in_sync = metadata["resourceVersion"], False
        cached.finalizers = metadata.get("finalizers", [])
        cached.status = body.get("status", {})

    def _index(self, cached: CachedResource) -> None:
        key, cluster = cached.resource.key, cached.resource.cluster_key
        if key in self._by_key:
            self._remove(key)
        self._by_key[key] = self._by_cluster.setdefault(cluster, {})[key] = cached
        self._wake(cluster)

    def _remove(self, key: Key) -> None:
        cluster = self._by_key.pop(key).resource.cluster_key
        del self._by_cluster[cluster][key]
        if not self._by_cluster[cluster]:
            del self._by_cluster[cluster]
        self._wake(cluster)


class ObjectCache:
    """Caches the objects that one cluster owns, its pods, and the Secrets that it refers to."""

    def __init__(self, kube: Kube, wake: Callable[[], None]) -> None:
        self._kube = kube
        self._wake = wake
        self._known: dict[Key, Body | None] = {}
        # Keys with a request under way. An event removes the key, and the answer is not cached.
        self._loading: set[Key] = set()
        self._used: set[Key] = set()

    async def read(self, keys: Collection[Key]) -> dict[Key, Body]:
        """Returns those of `keys` that exist, reading the ones that are not cached."""
        self._used.update(keys)
        found = {key: self._known[key] for key in keys if key in self._known}
        missing = [key for key in keys if key not in found]
        bodies = await map_bounded(
            missing, lambda key: self.keep(key, self._kube.get(key)), _READERS
        )
        found.update(zip(missing, bodies, strict=True))
        return {key: body for key, body in found.items() if body is not None}

    async def pods(self, namespace: str, labels: dict[str, str]) -> list[Body]:
        key = Key("Pod", namespace, "")
        self._used.add(key)
        listing = self._known.get(key) or await self.keep(
            key, self._kube.list("Pod", namespace, labels | {MANAGED_BY: MANAGER})
        )
        return list(listing["items"]) if listing else []

    async def keep(self, key: Key, request: Awaitable[Body | None]) -> Body | None:
        """Awaits a read or a write of `key`, and remembers the answer."""
        self._known.pop(key, None)
        self._loading.add(key)
        try:
            body = await request
            if key in self._loading and _is_watched(key, body):
                self._known[key] = body
            return body
        finally:
            self._loading.discard(key)

    def changed(self, key: Key, version: str | None) -> None:
        """Drops a cached object that an event outdates. `version` is None if it was deleted."""
        if key.kind == "Pod":
            key = key._replace(name="")
        known = self._known.get(key)
        if key in self._used and not (known and known["metadata"]["resourceVersion"] == version):
            self._invalidate(key)

    def relisted(self, kind: str) -> None:
        for key in self._used:
            if key.kind == kind:
                self._invalidate(key)

    def forget(self) -> None:
        """Empties the cache, so that what is still needed is read afresh."""
        self._known.clear()
        self._used.clear()

    def _invalidate(self, key: Key) -> None:
        self._known.pop(key, None)
        self._loading.discard(key)
        self._wake()


def _is_watched(key: Key, body: Body | None) -> bool:
    # An absence is safe to remember: creating an object fails if one has appeared since.
    if body is None or key.kind in (*WATCHED.metadata_only, "Pod"):
        return True
    labels = body["metadata"].get("labels", {})
    return key.kind in WATCHED.labelled and labels.get(MANAGED_BY) == MANAGER
