"""Opens the stores, and manages their namespaces, streams and table policies."""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from lakestream.api import capabilities, column_rules, transform_rules
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import AlreadyExists, InvalidArgument, NoSuchStream
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationStatus
from lakestream.api.streams import DEFAULT_SCHEMA_TYPES, Namespace, Stream, StreamSchema
from lakestream.api.values import Value
from lakestream.library.handles import Handle, check_range
from lakestream.library.log import Log
from lakestream.library.streams import StreamReader, StreamWriter
from lakestream.library.values import StreamIdentifier, StreamLayout, StreamMetadata
from lakestream.storage.engine import Engine, open_engine
from lakestream.storage.options import EngineOptions
from lakestream.tables import sql as tables_sql

_T = TypeVar("_T")
_V = TypeVar("_V", bound=Value)
StreamName = StreamIdentifier | str


@contextlib.asynccontextmanager
async def open(
    *, metadata: str, storage: str, flush_interval: float = EngineOptions.flush_interval
) -> AsyncIterator["StreamCatalog"]:
    """Opens the stores for an `async with` block, and yields their catalog. It sets up empty ones.

    `metadata` is `sqlite:///FILE` or `postgresql://HOST/DATABASE`, and `storage` is `file://FOLDER`
    or `s3://BUCKET/PATH`. Appends bound for an object gather for `flush_interval` seconds, 0 to 10.
    Raises `InvalidArgument`, `StoreUnavailable`, or `MustStop` for unpaired or too new stores.
    """
    if not 0 <= flush_interval <= 10:
        raise InvalidArgument(f"flush_interval is {flush_interval}; it must be 0 to 10 seconds")
    options = EngineOptions(flush_interval=flush_interval)
    async with (
        open_engine(metadata=metadata, storage=storage, options=options) as engine,
        StreamCatalog(engine) as catalog,
    ):
        yield catalog


class StreamCatalog(Handle):
    """Manages namespaces, streams and table policies, and opens the handles that read and write.

    Each call is atomic, and sees what any process committed before it. A stream is named by a
    `StreamIdentifier` or as `namespace/name`. A call that needs an absent stream raises
    `NoSuchStream`, or `StreamPermanentlyDeleted` if it was dropped. See `Handle` for other errors.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__("the catalog", None)
        self._engine = engine

    # Namespaces

    async def create_namespace(
        self, name: str, properties: Mapping[str, str] | None = None
    ) -> Namespace:
        """Creates a namespace and returns it. Raises `AlreadyExists` if the name is taken."""
        namespace = _checked(Namespace(name, dict(properties or {})))

        def create(draft: Draft) -> None:
            if name in draft.namespaces:
                raise AlreadyExists(f"namespace {name!r} already exists")
            draft.put_namespace(namespace)

        await self._edit(create)
        return copy.deepcopy(namespace)

    async def list_namespaces(self) -> list[str]:
        """Returns the names of all namespaces, sorted."""
        return sorted((await self._snapshot()).namespaces)

    async def namespace_exists(self, name: str) -> bool:
        """Returns whether a namespace has this name."""
        return name in (await self._snapshot()).namespaces

    async def load_namespace_metadata(self, name: str) -> Namespace:
        """Returns the namespace with its properties and policy, or raises `NoSuchNamespace`."""
        return copy.deepcopy((await self._snapshot()).namespace(name))

    async def drop_namespace(self, name: str) -> bool:
        """Drops a namespace and returns whether it existed, or raises `NamespaceNotEmpty`."""
        return await self._edit(lambda draft: draft.drop_namespace(name))

    async def set_namespace_properties(self, name: str, properties: Mapping[str, str]) -> None:
        """Merges the properties into those of the namespace, or raises `NoSuchNamespace`."""
        await self._edit_namespace(name, lambda n: {"properties": {**n.properties, **properties}})

    async def remove_namespace_properties(self, name: str, keys: Iterable[str]) -> None:
        """Removes those of the keys that the namespace has, or raises `NoSuchNamespace`."""
        gone = {keys} if isinstance(keys, str) else set(keys)
        await self._edit_namespace(
            name, lambda n: {"properties": {k: v for k, v in n.properties.items() if k not in gone}}
        )

    # Streams

    async def create_stream(
        self,
        stream: StreamName,
        *,
        partitions: int = 1,
        config: Mapping[str, str] | None = None,
        schema: StreamSchema | None = None,
        properties: Mapping[str, str] | None = None,
        materialization: MaterializationPolicy | None = None,
    ) -> StreamMetadata:
        """Creates a stream and returns it. `config` holds topic configs, such as `retention.ms`.

        Raises `NoSuchNamespace`, `AlreadyExists`, or `StreamPermanentlyDeleted` for a dropped name.
        """
        check_range("partitions", partitions, 1)
        wanted = Stream(
            *StreamIdentifier.of(stream),
            config=dict(config or {}),
            schema=schema or StreamSchema(),
            properties=dict(properties or {}),
            policy=_checked_own_policy(materialization),
        )
        wanted = _checked(wanted)
        return _describe(await self._edit(lambda draft: draft.create_stream(wanted, partitions)))

    async def load_stream(self, stream: StreamName) -> StreamMetadata:
        """Returns the stream as it is now, or raises `NoSuchStream`."""
        return _describe(await self._stream(stream))

    async def load_topic(self, topic: str) -> StreamMetadata:
        """Returns the stream that Kafka clients know by this name, or raises `NoSuchStream`."""
        if found := (await self._snapshot()).topics.get(topic):
            return _describe(found)
        raise NoSuchStream(f"topic {topic!r} does not exist")

    async def stream_exists(self, stream: StreamName) -> bool:
        """Returns whether the stream exists. One that was dropped does not."""
        return StreamIdentifier.of(stream).full_name in (await self._snapshot()).streams

    async def list_streams(self, namespace: str) -> list[StreamIdentifier]:
        """Returns the namespace's streams, sorted by name, or raises `NoSuchNamespace`."""
        catalog = await self._snapshot()
        catalog.namespace(namespace)
        names = (each.name for each in catalog.streams.values() if each.namespace == namespace)
        return [StreamIdentifier(namespace, name) for name in sorted(names)]

    async def increase_partitions(self, stream: StreamName, total: int) -> StreamMetadata:
        """Grows the stream to `total` partitions and returns it. Fewer is an `InvalidArgument`."""
        check_range("total", total, 1)
        return await self._edit_stream(stream, lambda _: {"partitions": total})

    async def replace_stream_properties(
        self, stream: StreamName, properties: Mapping[str, str], source_revision: int
    ) -> StreamMetadata:
        """Replaces the properties if the revision is newer than the last. Returns the stream."""
        check_range("source_revision", source_revision, 0)
        fields = {
            "properties": _checked(Stream("", "", properties=dict(properties))).properties,
            "source_revision": int(source_revision),
        }
        return await self._edit_stream(
            stream, lambda current: fields if source_revision > current.source_revision else {}
        )

    async def drop_stream(self, stream: StreamName, *, purge: bool = False) -> bool:
        """Fences the identifier for good, and returns whether a live stream had it.

        With `purge`, now or in a later call, GC erases the records. A table is never touched.
        """
        name = StreamIdentifier.of(stream)
        return await self._edit(lambda draft: draft.drop_stream(*name, purge=purge))

    async def get_layout(self, stream: StreamName) -> StreamLayout:
        """Returns the ids of the stream's logs, in partition order."""
        return StreamLayout((await self._stream(stream)).log_ids)

    async def open_log(
        self, stream: StreamName, partition: int | None = None, *, log_id: int | None = None
    ) -> Log:
        """Returns a handle on one log, by partition or by id. A stream's only log needs neither."""
        layout = await self.get_layout(stream)
        if log_id is not None and partition is None:
            return Log(self._engine, layout.position(log_id, 0).log_id, self)
        if log_id is not None or (partition is None and layout.log_count > 1):
            raise InvalidArgument(
                f"name one of the stream's {layout.log_count} logs, by partition or by log_id"
            )
        check_range("partition", partition or 0, 0, layout.log_count - 1)
        return Log(self._engine, layout.log_ids[partition or 0], self)

    async def open_writer(self, stream: StreamName) -> StreamWriter:
        """Returns a handle that routes records to the stream's partitions."""
        return StreamWriter(self._engine, await self._stream(stream), self)

    async def open_reader(self, stream: StreamName) -> StreamReader:
        """Returns a handle that reads any of the stream's logs."""
        return StreamReader(self._engine, await self._stream(stream), self)

    # Tables

    async def register_table_catalog(self, catalog: TableCatalog) -> None:
        """Adds a table catalog, for policies to name in `catalog_ref`.

        Raises `AlreadyExists`, or `InvalidArgument` for a secret or a setting that it cannot take.
        """
        catalog = _checked(catalog)
        if refused := capabilities.refused_in_catalog(catalog):
            causes = "; ".join(f"{field}: {cause}" for field, cause in refused)
            raise InvalidArgument(f"table catalog {catalog.name!r}: {causes}")

        def register(draft: Draft) -> None:
            if catalog.name in draft.table_catalogs:
                raise AlreadyExists(f"table catalog {catalog.name!r} already exists")
            draft.put_table_catalog(catalog)

        await self._edit(register)

    async def unregister_table_catalog(self, name: str) -> bool:
        """Forgets a table catalog, leaving its tables, and returns whether it was registered."""
        return await self._edit(lambda draft: draft.remove_table_catalog(name))

    async def get_table_catalog(self, name: str) -> TableCatalog | None:
        """Returns the table catalog of this name, or None."""
        return copy.deepcopy((await self._snapshot()).table_catalogs.get(name))

    async def list_table_catalogs(self) -> list[TableCatalog]:
        """Returns all table catalogs, sorted by name."""
        known = (await self._snapshot()).table_catalogs
        return [copy.deepcopy(known[name]) for name in sorted(known)]

    async def set_cluster_default_materialization(
        self, policy: MaterializationPolicy | None
    ) -> None:
        """Sets the table policy of every namespace that has none of its own. None clears it."""
        policy = _checked_policy(policy)
        await self._edit(lambda d: d.set_settings(replace(d.settings, materialization=policy)))

    async def cluster_default_materialization(self) -> MaterializationPolicy | None:
        """Returns the cluster's default table policy, or None."""
        return copy.deepcopy((await self._snapshot()).settings.materialization)

    async def set_namespace_materialization(self, name: str, policy: MaterializationPolicy) -> None:
        """Sets the table policy of the namespace's streams, or raises `NoSuchNamespace`."""
        await self._edit_namespace(name, lambda _: {"materialization": _checked_policy(policy)})

    async def clear_namespace_materialization(self, name: str) -> None:
        """Puts the namespace back on the cluster's table policy, or raises `NoSuchNamespace`."""
        await self._edit_namespace(name, lambda _: {"materialization": None})

    async def set_stream_materialization(
        self, stream: StreamName, policy: MaterializationPolicy
    ) -> None:
        """Sets the stream's own table policy, whose fields override those that it inherits."""
        await self._edit_stream(stream, lambda _: {"policy": _checked_own_policy(policy)})

    async def clear_stream_materialization(self, stream: StreamName) -> None:
        """Removes the stream's own table policy, so that only the inherited one applies."""
        await self._edit_stream(stream, lambda _: {"policy": None})

    async def resolve_materialization(self, stream: StreamName) -> Resolution | None:
        """Returns the stream's table catalog, table and effective policy; None without a table."""
        catalog = await self._snapshot()
        return copy.deepcopy(catalog.resolve(catalog.stream(*StreamIdentifier.of(stream))))

    async def materialization_status(self, stream: StreamName) -> MaterializationStatus | None:
        """Returns what the compactors last reported of the stream's table, or None without one."""
        catalog = await self._snapshot()
        found = catalog.stream(*StreamIdentifier.of(stream))
        known = await self._engine.metadata.read(tables_sql.stream_statuses, catalog, [found])
        return known.get(found.id)

    async def _snapshot(self) -> Catalog:
        self._check_open()
        return await self._engine.catalog.refresh()

    async def _stream(self, stream: StreamName) -> Stream:
        return (await self._snapshot()).stream(*StreamIdentifier.of(stream))

    async def _edit(self, change: Callable[[Draft], _T]) -> _T:
        self._check_open()
        return await self._engine.catalog.edit(change)

    async def _edit_namespace(
        self, name: str, fields: Callable[[Namespace], dict[str, Any]]
    ) -> None:
        def change(draft: Draft) -> None:
            current = draft.namespace(name)
            draft.put_namespace(_checked(replace(current, **fields(current))))

        await self._edit(change)

    async def _edit_stream(
        self, stream: StreamName, fields: Callable[[Stream], dict[str, Any]]
    ) -> StreamMetadata:
        def change(draft: Draft) -> Stream:
            current = draft.stream(*StreamIdentifier.of(stream))
            return draft.update_stream(current, **fields(current))

        return _describe(await self._edit(change))


def _checked(value: _V) -> _V:
    """Returns a copy as it will be read back. One ill-typed value would stop every reader."""
    try:
        # JSON would turn bytes and numeric keys into text, and so hide the mistake.
        plain = msgspec.convert(msgspec.to_builtins(value, builtin_types=(bytes,)), type(value))
        return msgspec.json.decode(msgspec.json.encode(plain), type=type(value))
    except (msgspec.ValidationError, TypeError, UnicodeError) as error:
        raise InvalidArgument(f"not a valid {type(value).__name__}: {error}") from None


def _checked_policy(policy: MaterializationPolicy | None) -> MaterializationPolicy | None:
    if policy is None:
        return None
    if not isinstance(policy, MaterializationPolicy):
        raise InvalidArgument(f"expected a MaterializationPolicy, not {type(policy).__name__}")
    policy = _checked(policy)
    for key, value in (policy.connection_overrides or {}).items():
        if capabilities.secrets_in(key, value):
            raise InvalidArgument(
                f"connection_overrides[{key!r}] holds a secret, which the metadata store never "
                "keeps: name it in the table catalog's secret_keys"
            )
    for field, reason in column_rules.bad_hints(policy.columns or ()):
        raise InvalidArgument(f"{field}: {reason}")
    for field, reason in transform_rules.problems(policy):
        raise InvalidArgument(f"{field}: {reason}")
    if policy.default_schema_type not in (None, *DEFAULT_SCHEMA_TYPES):
        raise InvalidArgument(
            f"default_schema_type must be one of {', '.join(DEFAULT_SCHEMA_TYPES)}"
        )
    return policy


def _checked_own_policy(policy: MaterializationPolicy | None) -> MaterializationPolicy | None:
    policy = _checked_policy(policy)
    if policy and policy.default_schema_type:
        raise InvalidArgument("default_schema_type is for a baseline; give the stream a schema")
    return policy


def _describe(stream: Stream) -> StreamMetadata:
    return StreamMetadata(
        identifier=StreamIdentifier(stream.namespace, stream.name),
        topic=stream.topic,
        layout=StreamLayout(stream.log_ids),
        config=MappingProxyType(stream.config),
        schema=stream.schema,
        properties=MappingProxyType(stream.properties),
        source_revision=stream.source_revision,
        materialization=copy.deepcopy(stream.policy),
        metadata_version=stream.version,
    )
