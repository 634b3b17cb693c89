"""Every use of PyIceberg's private names is in this module, and is listed in `HOOKS`.

If PyIceberg renamed a method that is overridden here, the override would silently stop running.
So importing this module fails, with the hook's name, when one is gone.
"""

import functools
import importlib.util
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from pyiceberg import manifest
from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import FileIO
from pyiceberg.schema import Schema
from pyiceberg.table import StagedTable, Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties, TableVersion
from pyiceberg.types import IntegerType, ListType, StructType

from lakestream.tables.sink import CommitConflict
from lakestream.tables.sinks.iceberg.files import CatalogFiles
from lakestream.tables.sinks.iceberg.updates import apply_updates

_METASTORE = "_load_file_io _update_and_stage_table"
HOOKS = {
    "pyiceberg.manifest": "_with_partition _meta _spec _schema",
    "pyiceberg.catalog": f"{_METASTORE} _parse_metadata_version",
    "pyiceberg.catalog.rest": "_load_file_io _config_headers",
    "pyiceberg.catalog.sql": f"{_METASTORE} _init_catalog",
    "pyiceberg.catalog.glue": _METASTORE,
    "pyiceberg.catalog.hive": f"{_METASTORE} _client _HiveClient _init_thrift_transport _transport"
    " _uri _kerberos_auth _kerberos_service_name",
    "thrift.transport.TTransport": "_TBufferedTransport__trans",
}


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _check_hooks() -> None:
    """Read each module's code without running it: the four catalog clients would take 30 MiB."""
    for module, hooks in HOOKS.items():
        spec: Any = importlib.util.find_spec(module)
        present = set(_names_in(spec.loader.get_code(module))) if spec else set()
        if gone := [hook for hook in hooks.split() if hook not in present]:
            raise ImportError(
                f"{module} no longer has {', '.join(gone)}, which {__name__} relies on: "
                "install the version of PyIceberg that Lakestream requires"
            )


_check_hooks()


class DeleteManifestWriter(manifest.ManifestWriterV2):
    """Writes a manifest of delete files. PyIceberg has a writer only for data files."""

    def _with_partition(self, format_version: TableVersion) -> Schema:
        """`equality_ids` are ints. PyIceberg makes them longs, which Java cannot read."""
        ints = {"field_type": ListType(136, IntegerType(), element_required=True)}
        partition = self._spec.partition_type(self._schema)
        columns = manifest.data_file_with_partition(partition, format_version)
        fields = (
            f.model_copy(update=ints) if f.name == "equality_ids" else f for f in columns.fields
        )
        return manifest.manifest_entry_schema_with_data_file(format_version, StructType(*fields))

    def content(self) -> manifest.ManifestContent:
        return manifest.ManifestContent.DELETES

    @property
    def _meta(self) -> dict[str, str]:
        return {**super()._meta, "content": "deletes"}


class FileIOPatch:
    """Makes a catalog client read and write through `CatalogFiles`."""

    properties: Properties

    def _load_file_io(
        self, properties: Properties = EMPTY_DICT, location: str | None = None
    ) -> FileIO:
        return CatalogFiles({**self.properties, **properties})


class MetastorePatch(FileIOPatch, MetastoreCatalog):
    """Makes a SQL, Glue or Hive client, which writes the metadata itself, use `apply_updates`."""

    def _update_and_stage_table(
        self,
        current_table: Table | None,
        table_identifier: Identifier,
        requirements: tuple[TableRequirement, ...],
        updates: tuple[TableUpdate, ...],
    ) -> StagedTable:
        if current_table is None:
            raise CommitConflict("the table was dropped")
        for requirement in requirements:
            requirement.validate(current_table.metadata)
        metadata = apply_updates(current_table.metadata, current_table.metadata_location, updates)
        version = self._parse_metadata_version(current_table.metadata_location) + 1
        locations = load_location_provider(metadata.location, metadata.properties)
        location = locations.new_table_metadata_file_location(version)
        files = self._load_file_io(metadata.properties, location)
        return StagedTable(table_identifier, metadata, location, files, self)


def rest_catalog_class(timeout: float) -> type[Catalog]:
    """Return a REST client whose requests time out, including the first one for a token."""
    from pyiceberg.catalog.rest import RestCatalog

    class Client(FileIOPatch, RestCatalog):
        def _config_headers(self, session: Any) -> None:
            super()._config_headers(session)
            session.request = functools.partial(session.request, timeout=timeout)

    return Client


def sql_catalog_class(configure: Callable[[Any], None]) -> type[Catalog]:
    """Return a SQL client that passes its SQLAlchemy engine to `configure` before any query."""
    from pyiceberg.catalog.sql import SqlCatalog

    class Client(MetastorePatch, SqlCatalog):
        def _init_catalog(self) -> None:
            configure(self.engine)
            super()._init_catalog()

    return Client


def hive_catalog_class(uris: str, ugi: str | None, timeout: float) -> type[Catalog]:
    """Return a Hive client that times out, fails over between `uris`, and is safe for threads."""
    from pyiceberg.catalog import hive
    from thrift.transport.TTransport import TTransportException

    class Connection(hive._HiveClient):
        """Connects to the first metastore that answers."""

        def _init_thrift_transport(self) -> Any:
            transport = super()._init_thrift_transport()
            socket = getattr(transport, "transport", None) or transport._TBufferedTransport__trans
            socket.setTimeout(timeout * 1000)
            return transport

        def __enter__(self) -> Any:
            untried = uris.split(",")
            while True:
                self._uri = untried.pop(0)
                self._transport = self._init_thrift_transport()
                try:
                    return super().__enter__()
                except TTransportException:
                    if not untried:
                        raise

    class Client(MetastorePatch, hive.HiveCatalog):
        @property
        def _client(self) -> Connection:
            """Connect anew for each call: PyIceberg keeps one socket, which threads can't share."""
            base = self._template
            return Connection(base._uri, ugi, base._kerberos_auth, base._kerberos_service_name)

        @_client.setter
        def _client(self, client: hive._HiveClient) -> None:
            self._template = client

    return Client
