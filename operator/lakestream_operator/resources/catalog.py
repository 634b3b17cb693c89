"""The TableCatalog resource, which says where tables are kept."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field, StrictBool

from lakestream_operator.resources import base
from lakestream_operator.resources.base import Column, Model, Resource, Rule, Text


class ValueSource(Model):
    """Where a connection setting's value is kept."""

    secret_key_ref: base.KeyRef
    """The Secret key that holds the value."""


class CatalogAccess(Model):
    """The table namespaces to which one Kubernetes namespace may write."""

    namespace: base.NamespaceName
    """The Kubernetes namespace whose policies this entry is for."""
    table_namespaces: Annotated[tuple[Text, ...], Field(max_length=256)]
    """The table namespaces that they may write to; `*` for all."""


class CatalogSpec(Model):
    """What is wanted of a table catalog."""

    cluster_ref: base.ClusterRef
    """The cluster, which must be in this namespace. Immutable."""
    type: Annotated[str, Field(max_length=63, pattern=r"^[A-Z][A-Z0-9_]*$")]
    """ICEBERG, DELTA, DELTA_UC, CLICKHOUSE, NONE (compacted objects only), or the name of a sink
    that is installed in the image. Immutable."""
    connection: dict[str, base.Scalar] = {}
    """ICEBERG: PyIceberg's catalog properties; empty for the built-in catalog. DELTA: `warehouse`;
    empty for the cluster's object store. DELTA_UC: `uri`, `catalog`, `token`. CLICKHOUSE: `dsn`,
    `user`, `password`. Secret values go in `connectionFrom`."""
    connection_from: dict[str, ValueSource] = {}
    """Connection keys whose values come from Secrets. They never reach the metadata store."""
    access: tuple[CatalogAccess, ...] = ()
    """Where other namespaces' policies may write. Default: only the table namespace of their own
    name."""
    allowed_overrides: tuple[Text, ...] = ()
    """The connection keys that a policy may override. Default: none."""
    properties: dict[str, base.Scalar] = {}
    """Set on the tables that it creates."""
    suspend: StrictBool = False
    """The operator leaves this resource alone; data keeps flowing."""

    rules = (
        base.CLUSTER_REF_IS_IMMUTABLE,
        Rule(
            "type", "type cannot change; create another TableCatalog", "self.type == oldSelf.type"
        ),
    )


class TableCatalog(Resource):
    """A place for tables: an Iceberg catalog, a Delta warehouse, Unity Catalog or ClickHouse."""

    kind = "TableCatalog"
    plural = "tablecatalogs"
    short_name = "lstc"
    columns = (Column("Cluster", ".spec.clusterRef.name"), Column("Type", ".spec.type"))

    spec: CatalogSpec

    def secret_keys(self) -> Iterator[tuple[str, str]]:
        for source in self.spec.connection_from.values():
            yield self.metadata.namespace, source.secret_key_ref.name
