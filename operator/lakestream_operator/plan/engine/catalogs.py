"""Plans the engine's table catalogs from the TableCatalog resources."""

from lakestream.api import admin
from lakestream.api.catalog import Catalog
from lakestream.api.policy import CatalogType
from lakestream_operator.plan.conditions import Condition, Reason, SpecRejected
from lakestream_operator.plan.engine import convert
from lakestream_operator.plan.engine.changeset import READY, ChangeSet
from lakestream_operator.plan.engine.declared import Declared
from lakestream_operator.resources import TableCatalog


def plan_catalogs(
    changeset: ChangeSet, catalogs: Declared[TableCatalog], secrets: convert.Secrets
) -> dict[str, dict[str, str] | None]:
    """Plans the catalogs, and returns their secret values as `EnginePlan.catalog_secrets`."""
    home = changeset.cluster.metadata.namespace
    values: dict[str, dict[str, str] | None] = {
        name: None for namespace, name in (*catalogs.frozen, *catalogs.active) if namespace == home
    }
    for (_, name), resource in catalogs.active.items():
        try:
            wanted, values[name] = convert.declared_catalog(resource, secrets)
        except SpecRejected as rejected:
            changeset.conditions[resource.key] = rejected.condition
            continue
        status = changeset.report.catalog_statuses.get(name)
        adopted = name in changeset.draft.settings.declared_catalogs
        if not adopted or wanted != changeset.draft.table_catalogs.get(name):
            condition = changeset.propose(admin.SetTableCatalog(name, wanted))
        elif status and not status.reachable:
            condition = Condition(Reason.CATALOG_UNREACHABLE, status.message)
        elif status is None and (wanted.connection or wanted.secret_keys):
            condition = Condition(Reason.CHECKING_CATALOG, "Waiting for a compactor to reach it")
        else:
            condition = READY
        changeset.conditions[resource.key] = condition
    for name in changeset.report.catalog.settings.declared_catalogs:
        if name not in values and not _keeps_out_of_tables(changeset.draft, name):
            changeset.propose(admin.SetTableCatalog(name, None))
    return {name: hidden for name, hidden in values.items() if hidden != {}}


def allowed_overrides(catalogs: Declared[TableCatalog], home: str) -> dict[str, tuple[str, ...]]:
    """The connection keys that a policy may override, for each catalog in namespace `home`."""
    return {
        name: catalog.spec.allowed_overrides
        for (namespace, name), catalog in (catalogs.frozen | catalogs.active).items()
        if isinstance(catalog, TableCatalog) and namespace == home
    }


def _keeps_out_of_tables(catalog: Catalog, name: str) -> bool:
    """Whether a policy names this NONE catalog to opt out, so that it must outlast its resource."""
    known = catalog.table_catalogs.get(name)
    if known is None or known.type != CatalogType.NONE:
        return False
    policies = (
        catalog.settings.materialization,
        *(namespace.materialization for namespace in catalog.namespaces.values()),
        *(p for s in catalog.streams.values() for p in (s.policy, *s.additional.values())),
    )
    return any(policy and policy.catalog_ref == name for policy in policies)
