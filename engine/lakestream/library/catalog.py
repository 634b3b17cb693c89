"""The way in. Every call sees what any process had committed before it, and each edit is atomic."""

import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from lakestream.api import capabilities
from lakestream.api.catalog import Catalog, Draft
from lakestream.api.errors import AlreadyExists, InvalidArgument, NoSuchStream
from lakestream.api.policy import MaterializationPolicy, TableCatalog
from lakestream.api.resolution import Resolution
from lakestream.api.status import MaterializationStatus
from lakestream.api.streams import Namespace, Stream, StreamSchema
from lakestream.api.values import Value
from lakestream.library.handles import Handle, check_range
from lakestream.library.log import Log
from lakestream.library.streams import StreamReader, StreamWriter
from lakestream.library.values import StreamIdentifier, StreamLayout, StreamMetadata
from lakestream.storage.engine import Engine, EngineOptions, open_engine
from lakestream.tables import sql as materializations

_T = TypeVar("_T")
_V = TypeVar("_V", bound=Value)
StreamName = StreamIdentifier | str


@contextlib.asynccontextmanager
async def open(
    *, metadata: str, storage: str, flush_interval: float = EngineOptions.flush_interval
) -> AsyncIterator["StreamCatalog"]:
    """Initialises empty stores. Appends gather for `flush_interval` seconds into one object."""
    if not 0 <= flush_interval <= 10:
        raise InvalidArgument(f"flush_interval is {flush_interval}; it must be 0 to 10 seconds")
    options = EngineOptions(flush_interval=flush_interval)
    async with (
        open_engine(metadata=metadata, storage=storage, options=options) as engine,
        StreamCatalog(engine) as catalog,
    ):
        yield catalog


class StreamCatalog(Handle):
    """A stream is named by a `StreamIdentifier`, or as `namespace/name`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__("the catalog", None)
        self._engine = engine

    # Namespaces

    async def create_namespace(
        self, name: str, properties: Mapping[str, str] | None = None
    ) -> Namespace:
        namespace = _checked(Namespace(name, dict(properties or {})))

        def create(draft: Draft) -> None:
            if name in draft.namespaces:
                raise AlreadyExists(f"namespace {name!r} already exists")
            draft.put_namespace(namespace)

        await self._edit(create)
        return copy.deepcopy(namespace)

    async def list_namespaces(self) -> list[str]:
        return sorted((await self._snapshot()).namespaces)

    async def namespace_exists(self, name: str) -> bool:
        return name in (await self._snapshot()).namespaces

    async def load_namespace_metadata(self, name: str) -> Namespace:
        return copy.deepcopy((await self._snapshot()).namespace(name))

    async def drop_namespace(self, name: str) -> bool:
        return await self._edit(lambda draft: draft.drop_namespace(name))

    async def set_namespace_properties(self, name: str, properties: Mapping[str, str]) -> None:
        """Adds to the properties that it has."""
        await self._edit_namespace(name, lambda n: {"properties": {**n.properties, **properties}})

    async def remove_namespace_properties(self, name: str, keys: Iterable[str]) -> None:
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
        """`config` holds Kafka topic configs, such as `retention.ms`."""
        check_range("partitions", partitions, 1)
        wanted = Stream(
            *StreamIdentifier.of(stream),
            config=dict(config or {}),
            schema=schema or StreamSchema(),
            properties=dict(properties or {}),
            policy=_checked_policy(materialization),
        )
        wanted = _checked(wanted)
        return _metadata(await self._edit(lambda draft: draft.create_stream(wanted, partitions)))

    async def load_stream(self, stream: StreamName) -> StreamMetadata:
        return _metadata(await self._stream(stream))

    async def load_topic(self, topic: str) -> StreamMetadata:
        """The stream that Kafka clients know by this name."""
        if found := (await self._snapshot()).topics.get(topic):
            return _metadata(found)
        raise NoSuchStream(f"topic {topic!r} does not exist")

    async def stream_exists(self, stream: StreamName) -> bool:
        return StreamIdentifier.of(stream).full_name in (await self._snapshot()).streams

    async def list_streams(self, namespace: str) -> list[StreamIdentifier]:
        catalog = await self._snapshot()
        catalog.namespace(namespace)
        names = (
            stream.name for stream in catalog.streams.values() if stream.namespace == namespace
        )
        return [StreamIdentifier(namespace, name) for name in sorted(names)]

    async def increase_partitions(self, stream: StreamName, total: int) -> StreamMetadata:
        check_range("total", total, 1)
        return await self._edit_stream(stream, lambda _: {"partitions": total})

    async def replace_stream_properties(
        self, stream: StreamName, properties: Mapping[str, str], source_revision: int
    ) -> StreamMetadata:
        """Changes nothing unless the revision is newer than the last one applied."""
        check_range("source_revision", source_revision, 0)
        fields = {
            "properties": _checked(Stream("", "", properties=dict(properties))).properties,
            "source_revision": int(source_revision),
        }
        return await self._edit_stream(
            stream, lambda current: fields if source_revision > current.source_revision else {}
        )

    async def drop_stream(self, stream: StreamName, *, purge: bool = False) -> bool:
        """Fences the identifier for good, and says whether a live stream had it.

        With `purge`, now or in a later call, GC erases the records. A table is never touched.
        """
        name = StreamIdentifier.of(stream)
        return await self._edit(lambda draft: draft.drop_stream(*name, purge=purge))

    async def get_layout(self, stream: StreamName) -> StreamLayout:
        return StreamLayout((await self._stream(stream)).log_ids)

    async def open_log(
        self, stream: StreamName, partition: int | None = None, *, log_id: int | None = None
    ) -> Log:
        """By partition or by id; a stream with one partition needs neither."""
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
        return StreamWriter(self._engine, await self._stream(stream), self)

    async def open_reader(self, stream: StreamName) -> StreamReader:
        return StreamReader(self._engine, await self._stream(stream), self)

    # Tables

    async def register_table_catalog(self, catalog: TableCatalog) -> None:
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
        return await self._edit(lambda draft: draft.remove_table_catalog(name))

    async def get_table_catalog(self, name: str) -> TableCatalog | None:
        return copy.deepcopy((await self._snapshot()).table_catalogs.get(name))

    async def list_table_catalogs(self) -> list[TableCatalog]:
        known = (await self._snapshot()).table_catalogs
        return [copy.deepcopy(known[name]) for name in sorted(known)]

    async def set_cluster_default_materialization(
        self, policy: MaterializationPolicy | None
    ) -> None:
        """The policy of every namespace that has none of its own. None clears it."""
        policy = _checked_policy(policy)
        await self._edit(lambda d: d.set_settings(replace(d.settings, materialization=policy)))

    async def cluster_default_materialization(self) -> MaterializationPolicy | None:
        return copy.deepcopy((await self._snapshot()).settings.materialization)

    async def set_namespace_materialization(self, name: str, policy: MaterializationPolicy) -> None:
        await self._edit_namespace(name, lambda _: {"materialization": _checked_policy(policy)})

    async def clear_namespace_materialization(self, name: str) -> None:
        await self._edit_namespace(name, lambda _: {"materialization": None})

    async def set_stream_materialization(
        self, stream: StreamName, policy: MaterializationPolicy
    ) -> None:
        await self._edit_stream(stream, lambda _: {"policy": _checked_policy(policy)})

    async def clear_stream_materialization(self, stream: StreamName) -> None:
        await self._edit_stream(stream, lambda _: {"policy": None})

    async def resolve_materialization(self, stream: StreamName) -> Resolution | None:
        """The table catalog, table and effective policy; None if it is not materialized."""
        catalog = await self._snapshot()
        return copy.deepcopy(catalog.resolve(catalog.stream(*StreamIdentifier.of(stream))))

    async def materialization_status(self, stream: StreamName) -> MaterializationStatus | None:
        """What the compactors last reported of the stream's table; None if it has no table."""
        catalog = await self._snapshot()
        found = catalog.stream(*StreamIdentifier.of(stream))
        known = await self._engine.metadata.read(materializations.stream_statuses, catalog, [found])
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

        return _metadata(await self._edit(change))


def _checked(value: _V) -> _V:
    """A copy, as it will be read back: one ill-typed value would keep every process from that."""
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
    return policy


def _metadata(stream: Stream) -> StreamMetadata:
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
