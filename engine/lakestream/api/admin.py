"""The admin API's messages, and what each change does to a catalog.

A change states a whole entry, so repeating one is harmless. A change of a stream names the version
that it was planned on, so it cannot undo an edit that its sender has not seen.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec
from msgspec.structs import replace

from lakestream.api.catalog import Catalog, Changes, Draft
from lakestream.api.errors import LakestreamError
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.status import CatalogStatus, MaterializationStatus
from lakestream.api.streams import ClusterSettings, Namespace, Stream
from lakestream.api.users import User
from lakestream.api.values import Value

MAX_CHANGES = 2000


class Outdated(LakestreamError):
    """The stream changed after the change was planned: look again, and plan again."""

    retriable = True


class SetSettings(Value, frozen=True, tag=True):
    settings: ClusterSettings


class SetBaseline(Value, frozen=True, tag=True):
    namespace: str
    policy: MaterializationPolicy | None = None
    owner: str = ""


class SetTableCatalog(Value, frozen=True, tag=True):
    name: str
    catalog: TableCatalog | None = None  # None removes it.


class SetUser(Value, frozen=True, tag=True):
    name: str
    user: User | None = None  # None removes it.


class SetStream(Value, frozen=True, tag=True):
    """`stream` is a reported one with edited fields or, without an id, a topic to create."""

    stream: Stream
    partitions: int


class DropStream(Value, frozen=True, tag=True):
    """Erases the stream's data, and leaves its table."""

    id: str
    version: int


Change = SetSettings | SetBaseline | SetTableCatalog | SetUser | SetStream | DropStream


class Refusal(Value, frozen=True):
    reason: str  # The error's class.
    message: str
    retriable: bool = False

    @staticmethod
    def of(error: LakestreamError) -> "Refusal":
        return Refusal(type(error).__name__, str(error), error.retriable)


class Progress(Value, frozen=True):
    """A stream's three frontiers, as offsets summed over its partitions."""

    appended: int = 0
    compacted: int = 0
    materialized: int = 0
    table: MaterializationStatus | None = None


class Known(Value, frozen=True):
    """The catalog that a caller already has."""

    cluster_id: str = ""
    version: int = 0


class Update(Value, frozen=True):
    """The catalog, without the streams that the caller has."""

    known: Known
    release: str
    settings: ClusterSettings
    namespaces: dict[str, Namespace]
    table_catalogs: dict[str, TableCatalog]
    users: dict[str, User]
    versions: dict[str, int]  # Of every stream, by id.
    streams: list[Stream]
    progress: dict[str, Progress]  # By stream id.
    catalog_statuses: dict[str, CatalogStatus]
    refusals: dict[int, Refusal] = {}  # By position in the request.
    broker_hosts: tuple[str, ...] = ()  # Of every live broker on these stores.


class ApplyRequest(Value, frozen=True):
    changes: list[Change]
    known: Known = Known()


@dataclass(frozen=True)
class Report:
    """What a caller knows of an engine. An entry that has not changed stays the same object."""

    catalog: Catalog = field(default_factory=Catalog)
    known: Known = field(default_factory=Known)
    release: str = ""
    progress: Mapping[str, Progress] = field(default_factory=dict)
    catalog_statuses: Mapping[str, CatalogStatus] = field(default_factory=dict)
    # The changes that were refused since the last full look, by their JSON.
    refusals: Mapping[bytes, Refusal] = field(default_factory=dict)
    broker_hosts: tuple[str, ...] = ()

    def refusal_of(self, change: Change) -> Refusal | None:
        return self.refusals.get(msgspec.json.encode(change)) if self.refusals else None

    def after(self, update: Update, sent: list[Change] | None = None) -> "Report | None":
        """None if `update` does not fit this report, as after a database restore."""
        old, known = self.catalog, update.known
        if old.streams and (
            known.cluster_id != self.known.cluster_id or known.version < old.version
        ):
            return None
        edits: Changes = {("cluster", "settings"): update.settings}
        for kind in ("namespaces", "table_catalogs", "users"):
            entries = dict.fromkeys(getattr(old, kind)) | getattr(update, kind)
            edits |= {(kind, key): value for key, value in entries.items()}
        for gone in old.by_id.keys() - update.versions.keys():
            edits["streams", old.by_id[gone].full_name] = None
        edits |= {("streams", stream.full_name): stream for stream in update.streams}
        catalog = old.after(edits, update.known.version)
        if update.versions != {id_: stream.version for id_, stream in catalog.by_id.items()}:
            return None
        progress, refusals = update.progress, {}
        if sent is not None:
            progress = {**self.progress, **progress}
            refusals = {**self.refusals}
            refusals |= {msgspec.json.encode(sent[i]): why for i, why in update.refusals.items()}
        return Report(
            catalog,
            update.known,
            update.release,
            progress,
            update.catalog_statuses,
            refusals,
            update.broker_hosts,
        )


def apply_all(draft: Draft, changes: Iterable[tuple[int, Change]]) -> dict[int, Refusal]:
    """One refused change does not stop the others."""
    refusals = {}
    for position, change in changes:
        try:
            apply(draft, change)
        except LakestreamError as error:
            refusals[position] = Refusal.of(error)
    return refusals


def apply(draft: Draft, change: Change) -> None:
    match change:
        case SetSettings(settings):
            draft.set_settings(
                replace(settings, declared_catalogs=draft.settings.declared_catalogs)
            )
        case SetBaseline(name, policy, owner):
            namespace = draft.namespaces.get(name, Namespace(name))
            draft.put_namespace(replace(namespace, materialization=policy, policy_owner=owner))
        case SetTableCatalog(name, catalog):
            declared = {*draft.settings.declared_catalogs} - {name}
            if catalog:
                draft.put_table_catalog(catalog)
                declared.add(name)
            else:
                draft.remove_table_catalog(name)
            draft.set_settings(replace(draft.settings, declared_catalogs=tuple(sorted(declared))))
        case SetUser(name, user):
            if user:
                draft.put_user(user)
            else:
                draft.remove_user(name)
        case SetStream(stream, partitions):
            _set_stream(draft, stream, partitions)
        case DropStream(id_, version):
            if id_ in draft.by_id:
                stream = _as_planned(draft, id_, version)
                draft.drop_stream(stream.namespace, stream.name, purge=True)


def _set_stream(draft: Draft, stream: Stream, partitions: int) -> None:
    declared = ("config", "schema", "properties", "policy", "grants", "owner")
    fields = {name: getattr(stream, name) for name in declared}
    if stream.id:
        current = _as_planned(draft, stream.id, stream.version)
        draft.update_stream(current, partitions=partitions, **fields)
    elif stream.topic in draft.topics:
        raise Outdated(f"topic {stream.topic} was created meanwhile")
    else:
        draft.create_topic(stream.namespace, stream.topic or "", partitions, **fields)


def _as_planned(draft: Draft, id_: str, version: int) -> Stream:
    stream = draft.by_id.get(id_)
    if stream is None or stream.version != version:
        raise Outdated("the topic was changed meanwhile")
    return stream
