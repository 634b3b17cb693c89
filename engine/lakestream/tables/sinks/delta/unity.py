"""The sink for external Delta tables that are registered in a Unity Catalog.

The Delta log is the source of truth, and the catalog's entry follows it. The API cannot alter a
table, so a change of columns deletes the entry and creates it again. What the entry held is first
saved in a table property. So a table that has this property and no entry was not dropped: its
registration was interrupted, and the next writer finishes it.
"""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables import sink
from lakestream.tables.sink import CommitConflict, Layout, Table, TableUnusable
from lakestream.tables.sinks.delta import unity_api
from lakestream.tables.sinks.delta.layout import CLAIM
from lakestream.tables.sinks.delta.sink import DeltaSink
from lakestream.tables.sinks.delta.storage import TableStorage, storage_at
from lakestream.tables.sinks.delta.table import DeltaTable
from lakestream.tables.sinks.delta.unity_api import Json, UnityApi
from lakestream.tables.toolkit.claim import read_claim
from lakestream.tables.toolkit.files import ClusterConnection, check_folder_names

_REGISTERING = "lakestream.unity.registering"
_NAME_LENGTH = 255
_EXTERNAL_DELTA = {"table_type": "EXTERNAL", "data_source_format": "DELTA"}


class _CatalogEntry:
    """A table's entry in the catalog, which may not exist yet."""

    def __init__(self, api: UnityApi, connection: Mapping[str, str], name: TableIdentifier) -> None:
        for part in (name.namespace, name.name):
            if re.search("[. ]", part) or len(part) > _NAME_LENGTH:
                raise TableUnusable(f"{part!r} cannot be part of a table's name in Unity Catalog")
        check_folder_names(name.namespace, name.name)
        self._api, self._connection = api, connection
        catalog = connection["catalog"]
        self._names = {"catalog_name": catalog, "schema_name": name.namespace, "name": name.name}
        self._full_name = ".".join(self._names.values())
        self.info = api.get("tables", self._full_name)
        self.location: str = self.info.get("storage_location", "") if self.info else ""

    def storage(self) -> TableStorage:
        if self.location.startswith(("/", "file:")):
            return storage_at(self.location, {})
        if self.info:
            request = {"table_id": self.info["table_id"], "operation": "READ_WRITE"}
        else:
            request = {"url": self.location, "operation": "PATH_CREATE_TABLE"}
        vended = self._api.credentials("table" if self.info else "path", request)
        return storage_at(self.location, self._connection, vended)

    def sync(self, table: DeltaTable) -> None:
        """Register the table again if its columns changed, or finish an interrupted attempt."""
        columns = unity_api.columns_of(table.schema, table.partition_columns)
        saved = table.properties.get(_REGISTERING)
        if self.info and not unity_api.same_columns(self.info.get("columns") or (), columns):
            saved = saved or json.dumps(self._user_settings(self.info))
            # Set it even if it is there already: of two writers, only one gets past this commit.
            table.set_properties({_REGISTERING: saved})
            self._api.delete_table(self._full_name)
            self.info = None
        if not saved:
            return
        kept = json.loads(saved)
        grants = kept.pop("grants", ())
        comments = kept.pop("columns", {})
        for column in columns:
            if column["name"] in comments:
                column["comment"] = comments[column["name"]]
        if self.info is None:
            self._ensure_schema()
            body = {**self._names, **_EXTERNAL_DELTA, "storage_location": self.location, **kept}
            self.info = self._api.post("tables", {**body, "columns": columns})
        if grants:
            self._api.grant(self._full_name, grants)
        table.set_properties({_REGISTERING: ""})

    def _user_settings(self, info: Json) -> Json:
        """Return the comments, properties and grants that the next entry must keep."""
        listed = info.get("columns") or ()
        if info.get("row_filter") or any(column.get("mask") for column in listed):
            raise TableUnusable(
                "the table's columns have changed, and registering it again would remove its row "
                "filter or column masks: change the columns in the catalog, or remove those"
            )
        kept = {key: info[key] for key in ("comment", "properties") if info.get(key)}
        comments = {column["name"]: column["comment"] for column in listed if column.get("comment")}
        return {**kept, "columns": comments, "grants": self._api.grants(self._full_name)}

    def _ensure_schema(self) -> None:
        catalog, schema = self._names["catalog_name"], self._names["schema_name"]
        if self._api.get("schemas", f"{catalog}.{schema}") is None:
            with contextlib.suppress(CommitConflict):
                self._api.post("schemas", {"name": schema, "catalog_name": catalog})


@dataclass(eq=False, repr=False)
class _UnityTable(DeltaTable):
    _entry: _CatalogEntry

    def replace(self, schema: pa.Schema, layout: Layout, claim: str) -> None:
        super().replace(schema, layout, claim)
        self._entry.sync(self)

    def arrange(self) -> None:
        self._entry.sync(self)
        super().arrange()

    def evolve(self, steps: Sequence[sink.Step], schema: pa.Schema) -> None:
        super().evolve(steps, schema)
        self._entry.sync(self)

    def rewrite(self, rewrite: sink.Rewrite, seconds: float) -> bool:
        if complete := super().rewrite(rewrite, seconds):
            self._entry.sync(self)
        return complete


class UnitySink(DeltaSink):
    """A Delta sink that finds tables through Unity Catalog, and keeps their entries current."""

    def __init__(self, connection: ClusterConnection) -> None:
        super().__init__(connection)
        self._catalog, self._properties = connection.values["catalog"], connection.properties
        self._api = UnityApi(connection.values["uri"], connection.values.get("token"))

    def check(self) -> None:
        self._catalog_info()

    def load(self, name: TableIdentifier, layout: Layout) -> _UnityTable | None:
        entry = self._entry(name)
        handle = entry.storage().open()
        if entry.info and handle is None:
            raise TableUnusable(f"the catalog lists the table, but {entry.location} holds none")
        if handle is None or not (entry.info or handle.metadata().configuration.get(_REGISTERING)):
            return None
        return _UnityTable(entry.storage, handle, layout, self._properties, self._schedule, entry)

    def create(self, name: TableIdentifier, schema: pa.Schema, layout: Layout, claim: str) -> Table:
        entry = self._entry(name)
        storage = entry.storage()
        # Dropping an external table leaves its files. They are read before the catalog is asked
        # again, so that a registration that ends meanwhile shows in one or the other.
        left = storage.open()
        if left and (left.metadata().configuration.get(_REGISTERING) or self._entry(name).info):
            raise CommitConflict("the table exists")
        if left and not _same_stream(left.metadata().configuration.get(CLAIM), claim):
            raise TableUnusable(
                f"{entry.location} holds a Delta table that the catalog does not list: "
                "remove it, or register it and set adoptExisting"
            )
        properties = {CLAIM: claim, _REGISTERING: "{}"}
        handle = left or self._create_at(storage, schema, layout, properties)
        table = _UnityTable(entry.storage, handle, layout, self._properties, self._schedule, entry)
        if left:
            table.replace_with(schema, layout, properties)
        entry.sync(table)
        return table

    def refuse_name(self, name: str) -> str | None:
        if len(name) > _NAME_LENGTH:
            return f"Unity Catalog takes names of at most {_NAME_LENGTH} characters"
        return super().refuse_name(name)

    def close(self) -> None:
        self._api.close()

    def _catalog_info(self) -> Json:
        if (info := self._api.get("catalogs", self._catalog)) is None:
            raise sink.SinkUnavailable(f"Unity Catalog has no catalog {self._catalog!r}: create it")
        return info

    def _entry(self, name: TableIdentifier) -> _CatalogEntry:
        entry = _CatalogEntry(self._api, self.connection.values, name)
        if entry.info is None:
            catalog = self._catalog_info()
            root = self.connection.values.get("warehouse") or catalog.get("storage_root")
            if not root:
                raise TableUnusable("the catalog has no storage root: set connection.warehouse")
            entry.location = f"{root.rstrip('/')}/{name.namespace}/{name.name}"
        elif not _EXTERNAL_DELTA.items() <= entry.info.items():
            raise TableUnusable("the name belongs to a table that is not an external Delta table")
        return entry


def _same_stream(*texts: str | None) -> bool:
    old, new = (read_claim(text) for text in texts)
    if old is None or new is None:
        return False
    return (old.cluster, old.namespace, old.topic) == (new.cluster, new.namespace, new.topic)
