"""The checks that a baseline and a stream's own policy have in common."""

from collections.abc import Iterable

from lakestream.api import column_rules, resolution
from lakestream.api.capabilities import Refusal
from lakestream.api.catalog import Catalog
from lakestream.api.policy import CdcFormat, Framework, TableCatalog, WriteMode
from lakestream.api.policy import MaterializationPolicy as Policy
from lakestream.api.streams import SchemaType
from lakestream_operator.plan.conditions import Reason, SpecRejected, refused
from lakestream_operator.plan.engine.convert import (
    fields_refused,
)
from lakestream_operator.resources.parsing import FieldPath, suggestion

# The owner of a policy that the operator itself set, to stop tables. No resource has this name.
OPERATOR = "(operator)"


def reads_envelopes(policy: Policy) -> bool:
    """Whether values are Debezium's events, and not the rows themselves."""
    framework = policy.framework or Framework()
    flat = framework.cdc is not None and framework.cdc.format == CdcFormat.FLAT
    return framework.write_mode == WriteMode.CDC and not flat


def partitions_refused(own: Policy | None, refusals: Iterable[Refusal]) -> SpecRejected:
    """Refuses a partitioning that does not suit a stream's schema. It may be the baseline's."""
    if own and own.table and own.table.partition_by:
        return fields_refused(("spec",), refusals)
    message = "; ".join(f"the baseline's {refusal}" for refusal in refusals)
    return refused(Reason.FIELD_REFUSED, ("spec",) if own else ("spec", "schema"), message)


def untyped(policy: Policy, schema_type: str | None) -> list[Refusal]:
    # An adopted table gives its fields their types, and Debezium's JSON usually declares them.
    if schema_type != SchemaType.JSON or policy.adopt_existing or reads_envelopes(policy):
        return []
    return list(map(Refusal._make, column_rules.untyped_partitions(policy)))


def require_catalog(catalog: Catalog, policy: Policy, at: FieldPath) -> None:
    name = policy.catalog_ref
    if name not in catalog.table_catalogs:
        message = (
            f"TableCatalog {name} does not exist in the cluster's namespace, "
            f"or is not applied yet{suggestion(name, catalog.table_catalogs)}"
            if name
            else "is needed, since this namespace has no baseline that names a catalog"
        )
        raise refused(Reason.CATALOG_NOT_FOUND, (*at, "catalogRef"), message)


def require_access(catalog: TableCatalog, namespace: str, target: str, at: FieldPath) -> None:
    if not resolution.may_write(catalog, namespace, target):
        message = (
            f"TableCatalog {catalog.name} does not let namespace {namespace} write to the table "
            f"namespace {target}; add it to the catalog's spec.access"
        )
        raise refused(Reason.ACCESS_DENIED, at, message)
