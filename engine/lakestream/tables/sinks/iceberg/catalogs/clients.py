"""Opens PyIceberg's client for a REST, SQL, Glue or Hive catalog, with the timeouts that it lacks.

Clients are constructed directly: `load_catalog` would mix in the host's PyIceberg configuration.
"""

import functools
import os
from collections.abc import Mapping
from typing import Any

from pyiceberg.catalog import Catalog

from lakestream.tables.sink import TIMEOUT, TableUnusable
from lakestream.tables.sinks.iceberg import pyiceberg_patches
from lakestream.tables.sinks.iceberg.catalogs import sql
from lakestream.tables.sinks.iceberg.files import CatalogFiles

_BY_URI = {"http": "rest", "thrift": "hive", "sqlite": "sql", "postgres": "sql"}


def catalog_type(values: Mapping[str, str]) -> str:
    """Return the type that a connection states, or that its URI implies."""
    uri = values.get("uri", "")
    implied = next((kind for start, kind in _BY_URI.items() if uri.startswith(start)), "")
    kind = values.get("type", implied).lower()
    if kind not in _CLIENTS:
        raise TableUnusable(f"connection.type must be one of {', '.join(_CLIENTS)}")
    if kind != "glue" and not uri:
        raise TableUnusable(f"a catalog of type {kind} needs connection.uri")
    return kind


def connect(name: str, values: Mapping[str, str]) -> Catalog:
    # Some paths through PyIceberg go by this property, and bypass `FileIOPatch`.
    files = f"{CatalogFiles.__module__}.{CatalogFiles.__name__}"
    return _CLIENTS[catalog_type(values)](name, {**values, "py-io-impl": files})


def _rest(name: str, values: dict[str, Any]) -> Catalog:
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
    return pyiceberg_patches.rest_catalog_class(TIMEOUT)(name, **values)


def _sql(name: str, values: dict[str, Any]) -> Catalog:
    client = pyiceberg_patches.sql_catalog_class(lambda db: sql.limit_statements(db, TIMEOUT))
    uri = sql.with_timeouts(values["uri"], TIMEOUT)
    return client(name, **{"pool_pre_ping": "true", **values, "uri": uri})


def _glue(name: str, values: dict[str, Any]) -> Catalog:
    import botocore.config
    import botocore.session
    from pyiceberg.catalog.glue import GlueCatalog

    class Client(pyiceberg_patches.MetastorePatch, GlueCatalog):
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
    client = pyiceberg_patches.hive_catalog_class(values["uri"], values.get("ugi"), TIMEOUT)
    return client(name, **{"lock-check-max-wait-time": str(TIMEOUT / 4), **values})


_CLIENTS = {"rest": _rest, "sql": _sql, "glue": _glue, "hive": _hive}
