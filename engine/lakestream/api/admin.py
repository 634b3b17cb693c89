"""The admin API's messages, and what each change does to the catalog. This module is public.

Repeating a change is harmless. A change of a stream names the version that it was planned on, so it
cannot undo an edit that its sender has not seen. An entry that has other writers too is changed
only in the `fields` that the change names, so an older sender resets nothing that is new.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from lakestream.api import unknown_fields
from lakestream.api.catalog import Catalog, Changes, Draft
from lakestream.api.errors import InvalidArgument, LakestreamError
from lakestream.api.mirrors import Mirror, MirrorStatus
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.status import CatalogStatus, MaterializationStatus, Notice
from lakestream.api.streams import ClusterSettings, Namespace, Stream
from lakestream.api.users import User
from lakestream.api.values import Value

MAX_CHANGES = 2000
# The kinds of refusal that a sender can tell apart. A later release may have more.
SCHEMA, UNSUPPORTED = "schema", "unsupported"

# The fields that a change may set, as they are named in JSON.
_SETTINGS = ("namespace", "autoCreateTopics", "defaultPartitions", "gcPaused", "materialization")
_STREAM_FIELDS = ("config", "schema", "properties", "policy", "additional", "grants", "owner")


class Outdated(LakestreamError):
    """The stream changed after the change was planned: look again, and plan again."""

    retriable = True


class _Unsupported(LakestreamError):
    def __init__(self, fields: Collection[str]) -> None:
        super().__init__(f"the brokers' release cannot set {', '.join(fields)[:500]}")


class SetSettings(Value, frozen=True, tag=True):
    """Sets the named `fields` of the cluster's settings."""

    settings: ClusterSettings
    fields: tuple[str, ...]


class SetBaseline(Value, frozen=True, tag=True):
    """Sets or removes the policy that a namespace's streams inherit. `owner` is its resource."""

    namespace: str
    policy: MaterializationPolicy | None = None
    owner: str = ""


class SetTableCatalog(Value, frozen=True, tag=True):
    """Declares or removes a table catalog."""

    name: str
    catalog: TableCatalog | None = None  # None removes it.


class SetUser(Value, frozen=True, tag=True):
    """Declares or removes a user."""

    name: str
    user: User | None = None  # None removes it.


class SetMirror(Value, frozen=True, tag=True):
    """Declares or removes a mirror. Its topics stay, and take writes once it is removed."""

    name: str
    mirror: Mirror | None = None  # None removes it.


class SetStream(Value, frozen=True, tag=True):
    """Edits the named `fields` of a reported stream, or creates a topic if `stream` has no id."""

    stream: Stream
    partitions: int
    fields: tuple[str, ...] = ()


class DropStream(Value, frozen=True, tag=True):
    """Erases the stream's data, and leaves its table."""

    id: str
    version: int


Change = SetSettings | SetBaseline | SetTableCatalog | SetUser | SetMirror | SetStream | DropStream
_CHANGE_DECODER = msgspec.json.Decoder(Change)


class Refusal(Value, frozen=True):
    """Why one change was not applied, and whether sending it again can help."""

    message: str
    retriable: bool = False
    kind: str = ""

    @staticmethod
    def of(error: LakestreamError, kind: str = "") -> "Refusal":
        return Refusal(str(error), error.retriable, kind)


class Progress(Value, frozen=True):
    """How far a stream has come at each stage, as offsets summed over its partitions."""

    appended: int = 0
    compacted: int = 0
    materialized: int = 0
    table: MaterializationStatus | None = None
    notices: tuple[Notice, ...] = ()
    additional: dict[str, MaterializationStatus] = {}  # By the name of the table's policy.


class Known(Value, frozen=True):
    """Names the version of the catalog that a client already has."""

    cluster_id: str = ""
    version: int = 0


class Update(Value, frozen=True):
    """The answer to every call: the catalog, without the streams that the client already has."""

    known: Known
    release: str
    settings: ClusterSettings
    namespaces: dict[str, Namespace]
    table_catalogs: dict[str, TableCatalog]
    users: dict[str, User]
    versions: dict[str, int]  # Of every stream, by id.
    streams: list[Stream]
    progress: dict[str, Progress]  # By stream id.
    catalog_statuses: dict[str, CatalogStatus]  # By table catalog.
    refusals: dict[int, Refusal] = {}  # By position in the request.
    mirrors: dict[str, Mirror] = {}
    mirror_statuses: dict[str, MirrorStatus] = {}


class ApplyRequest(Value, frozen=True):
    """The body of `POST /v1/apply`."""

    changes: list[Change]
    known: Known = Known()


class RedriveRequest(Value, frozen=True, forbid_unknown_fields=True):
    """The body of `POST /v1/redrive`."""

    stream: str  # A topic, `<namespace>/<topic>`, or the name of a Stream.
    table: str = ""  # Which of its tables, as `tables.chosen_table` takes it.


class RedriveAsked(Value, frozen=True):
    """Names a redrive, whose progress is in the status of that stream's table."""

    namespace: str
    name: str
    request: int
    policy_name: str = ""  # Of the table's policy, if that is an additional one.


class _UnreadRequest(Value, frozen=True, forbid_unknown_fields=True):
    changes: list[msgspec.Raw]
    known: Known = Known()


@dataclass(frozen=True)
class Report:
    """A client's copy of an engine's state. An entry that has not changed stays the same object."""

    catalog: Catalog = field(default_factory=Catalog)
    known: Known = field(default_factory=Known)
    release: str = ""
    progress: Mapping[str, Progress] = field(default_factory=dict)
    catalog_statuses: Mapping[str, CatalogStatus] = field(default_factory=dict)
    # The changes that were refused since the state was last fetched, by their JSON.
    refusals: Mapping[bytes, Refusal] = field(default_factory=dict)
    mirror_statuses: Mapping[str, MirrorStatus] = field(default_factory=dict)

    def refusal_of(self, change: Change) -> Refusal | None:
        return self.refusals.get(msgspec.json.encode(change)) if self.refusals else None

    def after(self, update: Update, sent: list[Change] | None = None) -> "Report | None":
        """Returns this report with the update, which answered `sent`, or None if it does not fit.

        That happens after a database restore, and with an update from another release, which may
        see other fields in streams that have not changed.
        """
        old, known = self.catalog, update.known
        same_source = (known.cluster_id, update.release) == (self.known.cluster_id, self.release)
        if old.streams and (not same_source or known.version < old.version):
            return None
        edits: Changes = {("cluster", "settings"): update.settings}
        for kind in ("namespaces", "table_catalogs", "users", "mirrors"):
            entries = dict.fromkeys(getattr(old, kind)) | getattr(update, kind)
            edits |= {(kind, key): value for key, value in entries.items()}
        for gone in old.by_id.keys() - update.versions.keys():
            edits["streams", old.by_id[gone].full_name] = None
        edits |= {("streams", stream.full_name): stream for stream in update.streams}
        catalog = old.after(edits, known.version)
        if update.versions != {id_: stream.version for id_, stream in catalog.by_id.items()}:
            return None
        progress, refusals = update.progress, {}
        if sent is not None:
            progress = {**self.progress, **progress}
            refusals = {**self.refusals}
            refusals |= {msgspec.json.encode(sent[i]): why for i, why in update.refusals.items()}
        statuses, mirrors = update.catalog_statuses, update.mirror_statuses
        return Report(catalog, known, update.release, progress, statuses, refusals, mirrors)


def read_request(body: bytes) -> tuple[list[Change | Refusal], Known]:
    """Reads an `ApplyRequest`. A change that this release does not wholly know is refused alone."""
    request = msgspec.json.decode(body, type=_UnreadRequest)
    if len(request.changes) > MAX_CHANGES:
        raise InvalidArgument(f"a request holds at most {MAX_CHANGES} changes")
    return [_read_change(bytes(text)) for text in request.changes], request.known


def _read_change(text: bytes) -> Change | Refusal:
    try:
        change: Change = _CHANGE_DECODER.decode(text)
    except msgspec.ValidationError as error:
        return Refusal(f"the brokers' release cannot read the change: {error}", kind=UNSUPPORTED)
    if unknown := unknown_fields.unknown_fields(text, change):
        return Refusal.of(_Unsupported(unknown), UNSUPPORTED)
    return change


def apply(draft: Draft, change: Change) -> Refusal | None:
    """Applies one change. One that is refused leaves the draft as it was."""
    try:
        _apply(draft, change)
    except LakestreamError as error:
        return Refusal.of(error, UNSUPPORTED if isinstance(error, _Unsupported) else "")
    return None


def _apply(draft: Draft, change: Change) -> None:
    match change:
        case SetSettings(settings, fields):
            draft.set_settings(replace(draft.settings, **_chosen(settings, fields, _SETTINGS)))
        case SetBaseline(name, policy, owner):
            namespace = draft.namespaces.get(name, Namespace(name))
            draft.put_namespace(replace(namespace, materialization=policy, policy_owner=owner))
        case SetTableCatalog(name, table_catalog):
            declared = {*draft.settings.declared_catalogs} - {name}
            if table_catalog:
                draft.put_table_catalog(table_catalog)
                declared.add(name)
            else:
                draft.remove_table_catalog(name)
            draft.set_settings(replace(draft.settings, declared_catalogs=tuple(sorted(declared))))
        case SetUser(user=User() as user):
            draft.put_user(user)
        case SetUser(name):
            draft.remove_user(name)
        case SetMirror(mirror=Mirror() as mirror):
            draft.put_mirror(mirror)
        case SetMirror(name):
            draft.remove_mirror(name)
        case SetStream(stream, partitions, fields) if stream.id:
            chosen = _chosen(stream, fields, _STREAM_FIELDS)
            current = _as_planned(draft, stream.id, stream.version)
            draft.update_stream(current, partitions=partitions, **chosen)
        case SetStream(stream, partitions):
            if stream.topic in draft.topics:
                raise Outdated(f"topic {stream.topic} was created meanwhile")
            chosen = _chosen(stream, _STREAM_FIELDS, _STREAM_FIELDS)
            draft.create_topic(stream.namespace, stream.topic or "", partitions, **chosen)
        case DropStream(id_, version) if id_ in draft.by_id:
            stream = _as_planned(draft, id_, version)
            draft.drop_stream(stream.namespace, stream.name, purge=True)


def _chosen(value: Value, fields: Collection[str], settable: Collection[str]) -> dict[str, Any]:
    if others := [name for name in fields if name not in settable]:
        raise _Unsupported(others)
    attributes = unknown_fields.attributes(value)
    return {attributes[name]: getattr(value, attributes[name]) for name in fields}


def _as_planned(draft: Draft, id_: str, version: int) -> Stream:
    stream = draft.by_id.get(id_)
    if stream is None or stream.version != version:
        raise Outdated("the topic was changed meanwhile")
    return stream
