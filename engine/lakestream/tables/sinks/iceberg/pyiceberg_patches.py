"""PyIceberg's catalog clients, each given the timeouts that it lacks.

They are built directly: `load_catalog` would mix in the host's own PyIceberg configuration.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from typing import Any

from pyiceberg.catalog import Catalog, MetastoreCatalog
from pyiceberg.io import FileIO
from pyiceberg.table import StagedTable, Table
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.update import TableRequirement, TableUpdate
from pyiceberg.typedef import EMPTY_DICT, Identifier, Properties

from lakestream.tables.sink import TIMEOUT, CommitConflict, TableUnusable
from lakestream.tables.sinks.iceberg.files import CatalogFiles
from lakestream.tables.sinks.iceberg.updates import apply_updates

_BY_URI = {"http": "rest", "thrift": "hive", "sqlite": "sql", "postgres": "sql"}


class _OwnFiles:
    properties: Properties

    def _load_file_io(
        self, properties: Properties = EMPTY_DICT, location: str | None = None
    ) -> FileIO:
        return CatalogFiles({**self.properties, **properties})


class _OwnUpdates(_OwnFiles, MetastoreCatalog):
    """For the catalogs that keep only a pointer, where the client writes the metadata."""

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


def catalog_type(values: Mapping[str, str]) -> str:
    uri = values.get("uri", "")
    implied = next((kind for start, kind in _BY_URI.items() if uri.startswith(start)), "")
    kind = values.get("type", implied).lower()
    if kind not in _CLIENTS:
        raise TableUnusable(f"connection.type must be one of {', '.join(_CLIENTS)}")
    if kind != "glue" and not uri:
        raise TableUnusable(f"a catalog of type {kind} needs connection.uri")
    return kind


def connect(name: str, values: Mapping[str, str]) -> Catalog:
    # Some paths through PyIceberg go by this property and not by `_load_file_io`.
    files = f"{CatalogFiles.__module__}.{CatalogFiles.__name__}"
    return _CLIENTS[catalog_type(values)](name, {**values, "py-io-impl": files})


def _rest(name: str, values: dict[str, Any]) -> Catalog:
    from pyiceberg.catalog.rest import RestCatalog

    class Client(_OwnFiles, RestCatalog):
        def _config_headers(self, session: Any) -> None:
            """The first thing done to a new session, before it fetches a token."""
            super()._config_headers(session)
            session.request = functools.partial(session.request, timeout=TIMEOUT)

    if values.get("auth.type", "basic") not in ("basic", "noop"):
        raise TableUnusable(
            "connection.auth.type must be basic or noop; for OAuth2, give credential or token"
        )
    if values.setdefault("snapshot-loading-mode", "all") != "all":
        raise TableUnusable("connection.snapshot-loading-mode must be all: upkeep needs each one")
    # PyIceberg takes these two families as nested mappings.
    for key in [key for key in values if key.startswith(("auth.", "ssl."))]:
        *parents, leaf = key.split(".")
        level = functools.reduce(lambda outer, part: outer.setdefault(part, {}), parents, values)
        level[leaf] = values.pop(key)
    if not {"auth", "credential", "token"} & values.keys():
        values["auth"] = {"type": "noop"}  # Or it would send "Bearer None".
    return Client(name, **values)


def _sql(name: str, values: dict[str, Any]) -> Catalog:
    import sqlalchemy as sa
    from pyiceberg.catalog.sql import SqlCatalog

    milliseconds = int(TIMEOUT * 1000)

    class Client(_OwnUpdates, SqlCatalog):
        def _init_catalog(self) -> None:
            if self.engine.dialect.name == "postgresql":
                bound = f"SET LOCAL statement_timeout = {milliseconds}"
                sa.event.listen(self.engine, "begin", lambda link: link.exec_driver_sql(bound))
            super()._init_catalog()

    url = sa.make_url(values["uri"])
    if url.drivername.startswith("postgres"):
        limits = {
            "connect_timeout": str(max(2, int(TIMEOUT))),
            "tcp_user_timeout": str(milliseconds),
            "keepalives_idle": "10",
        }
        url = url.set(drivername="postgresql+psycopg", query={**limits, **url.query})
    uri = url.render_as_string(hide_password=False)
    return Client(name, **{"pool_pre_ping": "true", **values, "uri": uri})


def _glue(name: str, values: dict[str, Any]) -> Catalog:
    import botocore.config
    import botocore.session
    from pyiceberg.catalog.glue import GlueCatalog

    class Client(_OwnUpdates, GlueCatalog):
        pass

    session = botocore.session.Session()
    session.set_default_client_config(
        botocore.config.Config(connect_timeout=TIMEOUT / 4, read_timeout=TIMEOUT / 2)
    )
    # AWS_ENDPOINT_URL names the cluster's object store, which is not Glue.
    session.set_config_variable("ignore_configured_endpoint_urls", True)
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_GLUE"):
        values.setdefault("glue.endpoint", endpoint)
    if region := os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    values["glue.max-retries"] = int(values.get("glue.max-retries", 1))
    return Client(name, botocore_session=session, **values)


def _hive(name: str, values: dict[str, Any]) -> Catalog:
    from pyiceberg.catalog import hive
    from thrift.transport.TTransport import TTransportException

    class Link(hive._HiveClient):
        """One conversation, with the first of the metastores that answers."""

        def _init_thrift_transport(self) -> Any:
            transport = super()._init_thrift_transport()
            socket = getattr(transport, "transport", None) or transport._TBufferedTransport__trans
            socket.setTimeout(TIMEOUT * 1000)
            return transport

        def __enter__(self) -> Any:
            untried = values["uri"].split(",")
            while True:
                self._uri = untried.pop(0)
                self._transport = self._init_thrift_transport()
                try:
                    return super().__enter__()
                except TTransportException:
                    if not untried:
                        raise

    class Client(_OwnUpdates, hive.HiveCatalog):
        @property
        def _client(self) -> Link:
            """PyIceberg's own is one socket, which threads cannot share."""
            shared = self._template
            ugi = values.get("ugi")
            return Link(shared._uri, ugi, shared._kerberos_auth, shared._kerberos_service_name)

        @_client.setter
        def _client(self, client: hive._HiveClient) -> None:
            self._template = client

    return Client(name, **{"lock-check-max-wait-time": str(TIMEOUT / 4), **values})


_CLIENTS = {"rest": _rest, "sql": _sql, "glue": _glue, "hive": _hive}
