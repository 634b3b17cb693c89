"""A catalog outside the cluster, reached through PyIceberg: REST, SQL, Glue or Hive."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyiceberg import exceptions
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import CommitConflict, Connection, TableUnusable
from lakestream.tables.sinks.iceberg.catalogs.clients import catalog_type, connect
from lakestream.tables.sinks.iceberg.files import Files
from lakestream.tables.sinks.iceberg.state import NewTable, Requirements, TableState, Updates
from lakestream.tables.toolkit.files import check_folder_names

# Vended storage credentials last 15 minutes or more, and do not all say how long.
RENEW_SECONDS = 300.0


@dataclass(frozen=True)
class _Loaded(TableState):
    handle: Table
    loaded_at: float


class ExternalCatalog:
    """Implements `state.Catalog` on a PyIceberg client, which connects at the first call."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.Lock()
        self._connected: Catalog | None = None

    @property
    def _client(self) -> Catalog:
        if self._connected is None:
            # Not under the lock: with a dead endpoint, each caller would wait for all before it.
            client = connect(self._connection.catalog, self._connection.values)
            with self._lock:
                self._connected = self._connected or client
            if self._connected is not client:
                client.close()
        return self._connected

    @property
    def removes_schemas(self) -> bool:
        """A REST server applies updates itself, and many do not support `remove-schemas`."""
        return catalog_type(self._connection.values) != "rest"

    def check(self) -> None:
        self._client.list_namespaces()

    def _path(self, name: TableIdentifier) -> tuple[str, ...]:
        """Return PyIceberg's identifier. It is checked, since catalogs make a folder from it."""
        nested = catalog_type(self._connection.values) in ("rest", "sql")
        path = (*(name.namespace.split(".") if nested else [name.namespace]), name.name)
        check_folder_names(*path)
        return path

    def load(self, name: TableIdentifier) -> TableState | None:
        try:
            return _loaded(name, self._client.load_table(self._path(name)))
        except (exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
            return None
        except (exceptions.NoSuchIcebergTableError, exceptions.NoSuchPropertyException) as error:
            message = f"the name belongs to a table that is not Iceberg: {error}"
            raise TableUnusable(message) from None

    def create(self, name: TableIdentifier, table: NewTable) -> TableState:
        path = self._path(name)
        schema, spec, order, properties = table
        # Asking first lets a principal that may not create namespaces use one that exists.
        if not self._client.namespace_exists(path[:-1]):
            for depth in range(1, len(path)):
                if not self._client.namespace_exists(path[:depth]):
                    self._client.create_namespace_if_not_exists(path[:depth])
        try:
            created = self._client.create_table(path, schema, None, spec, order, properties)
        except exceptions.TableAlreadyExistsError:
            raise CommitConflict("the table exists") from None
        except ValueError as error:
            if "No default path" not in str(error):
                raise
            message = "the catalog has no place for it: set connection.warehouse"
            raise TableUnusable(message) from None
        return _loaded(name, created)

    def commit(self, state: TableState, requirements: Requirements, updates: Updates) -> TableState:
        assert isinstance(state, _Loaded)
        # Not through a Transaction, which would retry on top of whatever it found.
        try:
            reply = self._client.commit_table(state.handle, tuple(requirements), tuple(updates))
        except (exceptions.CommitFailedException, exceptions.NoSuchTableError) as error:
            raise CommitConflict(str(error)) from None
        return replace(state, metadata=reply.metadata, metadata_location=reply.metadata_location)

    def renew(self, state: TableState) -> TableState:
        assert isinstance(state, _Loaded)
        if time.monotonic() - state.loaded_at < RENEW_SECONDS:
            return state
        if (fresh := self.load(state.name)) is None:
            raise CommitConflict("the table was dropped")
        return replace(fresh, metadata=state.metadata, metadata_location=state.metadata_location)

    def orphan_metadata(self, state: TableState, locations: Sequence[str]) -> list[str]:
        return []  # The catalog names these files, and another writer's may be in flight.

    def close(self) -> None:
        if self._connected:
            self._connected.close()


def _loaded(name: TableIdentifier, table: Table) -> _Loaded:
    assert isinstance(table.io, Files)
    return _Loaded(name, table.metadata, table.metadata_location, table.io, table, time.monotonic())
