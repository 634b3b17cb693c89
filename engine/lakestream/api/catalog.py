"""The catalog: a snapshot of a cluster's streams, users and settings, and pure edits of it.

A topic name belongs to at most one stream. A dropped identifier is never used again. A method of
`Draft` that raises has changed nothing, so one edit can carry many independent requests.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from lakestream.api import errors, topics
from lakestream.api.mirrors import Mirror, check_mirror
from lakestream.api.policy import CatalogType, MaterializationPolicy, TableCatalog
from lakestream.api.resolution import Resolution, excludes, resolve
from lakestream.api.streams import LOGICAL_NAME, ClusterSettings, DroppedStream, Namespace, Stream
from lakestream.api.users import User
from lakestream.api.values import Value

MAX_NAME_LENGTH = 255
MAX_CLUSTER_PARTITIONS = 200_000

# Each kind of entry is also the name of the mapping of `Catalog` that holds it.
ENTRY_TYPES: dict[str, type[Value]] = {
    "cluster": ClusterSettings,
    "namespaces": Namespace,
    "streams": Stream,
    "dropped": DroppedStream,
    "table_catalogs": TableCatalog,
    "users": User,
    "mirrors": Mirror,
}
Changes = dict[tuple[str, str], Value | None]  # By kind and key. None removes the entry.

# Only topics have such names, and a topic id is never issued twice: they need no tombstone.
_TOPIC_STREAM = re.compile(r".+-topic-id-[A-Za-z0-9_-]{22}")
_DEFAULT_SETTINGS = ClusterSettings()


@dataclass
class Catalog:
    """One version of the catalog. Never change its mappings: an edit makes a new snapshot."""

    version: int = 0
    cluster: dict[str, ClusterSettings] = field(default_factory=dict)
    namespaces: dict[str, Namespace] = field(default_factory=dict)
    streams: dict[str, Stream] = field(default_factory=dict)  # By full name.
    dropped: dict[str, DroppedStream] = field(default_factory=dict)
    table_catalogs: dict[str, TableCatalog] = field(default_factory=dict)
    users: dict[str, User] = field(default_factory=dict)
    mirrors: dict[str, Mirror] = field(default_factory=dict)
    topics: dict[str, Stream] = field(default_factory=dict)  # By topic name.
    by_id: dict[str, Stream] = field(default_factory=dict)
    by_log: dict[int, Stream] = field(default_factory=dict)

    @property
    def settings(self) -> ClusterSettings:
        return self.cluster.get("settings", _DEFAULT_SETTINGS)

    def namespace(self, name: str) -> Namespace:
        if name not in self.namespaces:
            raise errors.NoSuchNamespace(f"namespace {name!r} does not exist")
        return self.namespaces[name]

    def stream(self, namespace: str, name: str) -> Stream:
        full_name = f"{namespace}/{name}"
        if full_name in self.streams:
            return self.streams[full_name]
        if full_name in self.dropped or _TOPIC_STREAM.fullmatch(name):
            raise errors.StreamPermanentlyDeleted(f"stream {full_name} was dropped for good")
        raise errors.NoSuchStream(f"stream {full_name} does not exist")

    def named(self, name: str) -> Stream | None:
        """Finds a stream by its topic, by `<namespace>/<topic>`, or by its Stream's name."""
        if name in self.topics:
            return self.topics[name]
        streams = self.streams.values()
        found = [s for s in streams if f"{s.namespace}/{s.topic or s.name}" == name]
        found = found or [s for s in streams if s.owner and s.owner.name == name]
        return found[0] if len(found) == 1 else None

    def baseline(self, namespace: str) -> MaterializationPolicy | None:
        """Returns the policy that the namespace's streams inherit: its own, or the cluster's."""
        known = self.namespaces.get(namespace)
        own = known.materialization if known else None
        return self.settings.materialization if own is None else own

    def resolve(self, stream: Stream) -> Resolution | None:
        return resolve(stream, self.baseline(stream.namespace), self.table_catalogs)

    def intended(self, stream: Stream) -> Resolution | None:
        """Returns the table that the policies ask for, even if its table catalog is missing."""
        baseline = self.baseline(stream.namespace)
        names = (policy.catalog_ref for policy in (stream.policy, baseline) if policy)
        assumed = {n: self.table_catalogs.get(n) or TableCatalog(n, "") for n in names if n}
        found = resolve(stream, baseline, assumed)
        return None if found is None or found.catalog.type == CatalogType.NONE else found

    def opts_out(self, stream: Stream) -> bool:
        """Says whether a policy states outright that the stream is to have no table."""
        own, baseline = stream.policy, self.baseline(stream.namespace)
        if own.enabled is False if own else excludes(baseline, stream):
            return True
        name = (own and own.catalog_ref) or (baseline and baseline.catalog_ref)
        known = self.table_catalogs.get(name or "")
        return known is not None and known.type == CatalogType.NONE

    def after(self, changes: Changes, version: int) -> "Catalog":
        catalog = Catalog(version, **self._copied())
        for (kind, key), value in changes.items():
            catalog._set(kind, key, value)
        return catalog

    def _copied(self) -> dict[str, Any]:
        names = (*ENTRY_TYPES, "topics", "by_id", "by_log")
        return {name: dict(getattr(self, name)) for name in names}

    def _set(self, kind: str, key: str, value: Value | None) -> None:
        entries = getattr(self, kind)
        old = entries.get(key)
        if isinstance(old, Stream):
            if self.topics.get(old.topic or "") is old:
                del self.topics[old.topic or ""]
            del self.by_id[old.id]
            for log_id in old.log_ids:
                del self.by_log[log_id]
        if value is None:
            entries.pop(key, None)
        else:
            entries[key] = value
        if isinstance(value, Stream):
            if value.topic:
                self.topics[value.topic] = value
            self.by_id[value.id] = value
            self.by_log.update(dict.fromkeys(value.log_ids, value))


class Draft(Catalog):
    """A catalog that is being edited; reading it shows the edits so far."""

    def __init__(self, base: Catalog, next_log_id: int | None = None) -> None:
        """A draft that is only tried out, and never stored, needs no `next_log_id`."""
        super().__init__(base.version + 1, **base._copied())
        self.next_log_id = next_log_id or max(base.by_log, default=0) + 1
        self.changes: Changes = {}
        self.from_resources = False  # If so, it may be a slip, and `api.safeguards` applies.
        self.from_mirror = False  # Only a mirror may add partitions to a topic that it copies.
        self.new_logs: list[int] = []
        self.retired_logs: list[int] = []
        self.purged_logs: list[int] = []

    def set_settings(self, settings: ClusterSettings) -> None:
        self._put("cluster", "settings", settings)

    def put_namespace(self, namespace: Namespace) -> None:
        _check_name("namespace", namespace.name)
        self._put("namespaces", namespace.name, namespace)

    def drop_namespace(self, name: str) -> bool:
        if any(stream.namespace == name for stream in self.streams.values()):
            raise errors.NamespaceNotEmpty(f"namespace {name!r} still has streams")
        return self._put("namespaces", name, None)

    def put_table_catalog(self, table_catalog: TableCatalog) -> None:
        _check_name("table catalog", table_catalog.name)
        self._put("table_catalogs", table_catalog.name, table_catalog)

    def remove_table_catalog(self, name: str) -> bool:
        return self._put("table_catalogs", name, None)

    def put_user(self, user: User) -> None:
        self._put("users", user.name, user)

    def remove_user(self, name: str) -> bool:
        return self._put("users", name, None)

    def put_mirror(self, mirror: Mirror) -> None:
        _check_name("mirror", mirror.name)
        _check_name("namespace", mirror.namespace)
        check_mirror(mirror)
        self._release(mirror.name, kept=mirror.copies)
        self._put("mirrors", mirror.name, mirror)

    def remove_mirror(self, name: str) -> bool:
        """Removes the mirror. Its topics keep their records, and take writes."""
        self._release(name, kept=lambda _: False)
        return self._put("mirrors", name, None)

    def _release(self, name: str, kept: Callable[[str], bool]) -> None:
        """Lets topics go, or hands them to another mirror of the same source, as after a rename."""
        if (old := self.mirrors.get(name)) is None:
            return
        place = old.source.bootstrap_servers, old.namespace
        alike = [
            other
            for other in self.mirrors.values()
            if other is not old and (other.source.bootstrap_servers, other.namespace) == place
        ]
        for topic, stream in list(self.topics.items()):
            if stream.origin and stream.origin.mirror == name and not kept(topic):
                if heir := next((other for other in alike if other.copies(topic)), None):
                    self.update_stream(stream, origin=replace(stream.origin, mirror=heir.name))
                else:
                    self.update_stream(stream, origin=replace(stream.origin, copying=False))

    def create_topic(
        self,
        namespace: str,
        topic: str,
        partitions: int = 1,
        config: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> Stream:
        """Creates a topic, and its namespace if needed. `fields` are those of its `Stream`."""
        _check_name("namespace", namespace)
        topics.check_topic_name(topic)
        if topic in self.topics:
            raise errors.AlreadyExists(f"topic {topic} already exists")
        topic_id = topics.new_topic_id()
        fields["properties"] = fields.get("properties", {}) | {LOGICAL_NAME: topic}
        name = f"{topic}-topic-id-{topic_id}"
        stream = Stream(namespace, name, topic_id, topic, config=dict(config or {}), **fields)
        stream = self._store(stream, partitions)
        if namespace not in self.namespaces:
            self.put_namespace(Namespace(namespace))
        return stream

    def create_stream(self, stream: Stream, partitions: int = 1) -> Stream:
        """Creates a stream. Its topic is its name or, if that is taken, `<namespace>.<name>`."""
        _check_name("stream", stream.name)
        self.namespace(stream.namespace)
        try:
            self.stream(stream.namespace, stream.name)
        except errors.StreamPermanentlyDeleted:
            raise
        except errors.NoSuchStream:
            names = (stream.name, f"{stream.namespace}.{stream.name}")
            free = (n for n in names if topics.is_topic_name(n) and n not in self.topics)
            stream = replace(stream, id=topics.new_topic_id(), topic=next(free, None), log_ids=())
            return self._store(stream, partitions)
        raise errors.AlreadyExists(f"stream {stream.full_name} already exists")

    def update_stream(
        self, stream: Stream, *, partitions: int | None = None, **fields: Any
    ) -> Stream:
        """Replaces `fields` of the stream and grows it to `partitions`."""
        current = self.stream(stream.namespace, stream.name)
        if "properties" in fields and current.topic and _TOPIC_STREAM.fullmatch(current.name):
            fields["properties"] = fields["properties"] | {LOGICAL_NAME: current.topic}
        count = len(current.log_ids) if partitions is None else partitions
        return self._store(replace(current, **fields), count)

    def drop_stream(self, namespace: str, name: str, *, purge: bool) -> bool:
        """Drops the stream, and bars its identifier for good, even one that never existed."""
        full_name = f"{namespace}/{name}"
        known = self.streams.get(full_name) or self.dropped.get(full_name)
        if known is None:
            _check_name("namespace", namespace)
            if not _TOPIC_STREAM.fullmatch(name):
                _check_name("stream", name)
        log_ids = known.log_ids if known else ()
        (self.purged_logs if purge else self.retired_logs).extend(log_ids)
        kept = () if purge else log_ids
        needed = kept or not _TOPIC_STREAM.fullmatch(name)
        self._put("dropped", full_name, DroppedStream(full_name, kept) if needed else None)
        return self._put("streams", full_name, None)

    def _store(self, stream: Stream, partitions: int) -> Stream:
        # What is stored already may be a newer release's, and is not checked again.
        stored = self.streams.get(stream.full_name)
        before = stored.config if stored else {}
        edited = {name: value for name, value in stream.config.items() if before.get(name) != value}
        config = stream.config | topics.checked_config(edited)
        added = partitions - len(stream.log_ids)
        if not 1 <= partitions <= topics.MAX_PARTITIONS:
            raise topics.InvalidPartitions(
                f"partitions is {partitions}; it must be from 1 to {topics.MAX_PARTITIONS}"
            )
        if added < 0:
            raise topics.InvalidPartitions(
                f"{stream.logical_name} has {len(stream.log_ids)} partitions, and they only grow"
            )
        if added and stored and stored.is_mirroring and not self.from_mirror:
            raise topics.InvalidPartitions(
                f"{stream.logical_name} is mirrored, so it has the source's "
                f"{len(stream.log_ids)} partitions until it is promoted"
            )
        if added and len(self.by_log) + added > MAX_CLUSTER_PARTITIONS:
            raise topics.InvalidPartitions(
                f"a cluster holds at most {MAX_CLUSTER_PARTITIONS} partitions"
            )
        new_logs = range(self.next_log_id, self.next_log_id + added)
        self.next_log_id += added
        self.new_logs.extend(new_logs)
        stream = replace(stream, config=config, log_ids=(*stream.log_ids, *new_logs))
        if stream != stored:
            stream = replace(stream, version=self.version)
            self._put("streams", stream.full_name, stream)
        return stream

    def _put(self, kind: str, key: str, value: Value | None) -> bool:
        if getattr(self, kind).get(key) == value:
            return False
        self._set(kind, key, value)
        self.changes[kind, key] = value
        return True


def _check_name(what: str, name: str) -> None:
    if not name.strip() or len(name) > MAX_NAME_LENGTH or "/" in name or not name.isprintable():
        raise errors.InvalidArgument(
            f"{name[:80]!r} is not a {what} name: use 1 to {MAX_NAME_LENGTH} printable "
            "characters other than '/'"
        )


def table_of(catalog: Catalog, stream: Stream) -> Resolution | None:
    """Returns the stream's table, or None if it has none or its policy gives no valid name."""
    try:
        resolution = catalog.resolve(stream)
    except errors.InvalidArgument:
        return None
    return None if resolution is None or resolution.catalog.type == CatalogType.NONE else resolution
